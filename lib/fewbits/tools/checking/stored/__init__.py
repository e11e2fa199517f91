"""The one reader of what a kernel takes or gives: elements and scales, in the layouts that libraries store."""

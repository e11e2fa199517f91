"""What experiments stand on: `compare`, statistics, jobs, and the models that notebooks train and score."""

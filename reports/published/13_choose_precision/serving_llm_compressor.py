import json
from pathlib import Path

from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier

unquantized = json.loads(Path('keep_nvfp4a16.json').read_text())
recipe = QuantizationModifier(targets="Linear", scheme='NVFP4A16', ignore=unquantized)
oneshot(model=model, recipe=recipe)

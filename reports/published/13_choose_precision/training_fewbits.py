import json
from pathlib import Path

import fewbits as fb

unquantized = json.loads(Path('keep_mosaic.json').read_text())
fb.convert(model, 'mosaic', skip=unquantized)

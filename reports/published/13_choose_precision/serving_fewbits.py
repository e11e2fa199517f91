import json
from pathlib import Path

import fewbits as fb

unquantized = json.loads(Path('keep_nvfp4a16.json').read_text())
fb.convert(model, 'nvfp4a16', skip=unquantized)

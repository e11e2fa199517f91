import json
from pathlib import Path

import fewbits as fb

keep = json.loads(Path('keep_mosaic.json').read_text())
fb.convert(model, 'mosaic', also_skip=keep)

import copy
import json
from pathlib import Path

import modelopt.torch.quantization as mtq

unquantized = json.loads(Path('keep_nvfp4a16.json').read_text())
config = copy.deepcopy(mtq.W4A16_NVFP4_CFG)
config["quant_cfg"] += [{"quantizer_name": f"{name}.*", "enable": False} for name in unquantized]
mtq.quantize(model, config, lambda model: [model(**batch) for batch in calibration])

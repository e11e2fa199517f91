from . import migrate as migrate, testing as testing
from .models.convert import ConversionWarning as ConversionWarning, convert as convert, revert as revert
from .models.coverage import coverage as coverage
from .models.watch import Health as Health, watch as watch
from .ops.attention.attention import attention as attention
from .ops.cast import cast as cast
from .ops.codes import decode as decode, encode as encode, pack_fp4 as pack_fp4, unpack_fp4 as unpack_fp4
from .ops.hadamard import hadamard as hadamard
from .ops.matmul import matmul as matmul
from .ops.products.gemm import gemm as gemm, run_kernel as run_kernel
from .ops.products.scaled_mm import scaled_mm as scaled_mm
from .ops.quantize import Quantized as Quantized, fake_quantize as fake_quantize, quantize as quantize
from .specs.accumulators import ACCUMULATORS as ACCUMULATORS, Accumulator as Accumulator, Datapath as Datapath
from .specs.attention_recipes import (
    ATTENTION_RECIPES as ATTENTION_RECIPES,
    AttentionRecipe as AttentionRecipe,
    get_attention_recipe as get_attention_recipe,
)
from .specs.deployments import DEPLOYMENTS as DEPLOYMENTS, Deployment as Deployment
from .specs.formats import FORMATS as FORMATS, Format as Format
from .specs.kernels import KERNELS as KERNELS, Kernel as Kernel
from .specs.recipes import (
    RECIPES as RECIPES,
    Product as Product,
    Recipe as Recipe,
    Treatment as Treatment,
    dosed as dosed,
    get_recipe as get_recipe,
)
from .specs.schemes import (
    SCALE_RULES as SCALE_RULES,
    SCHEMES as SCHEMES,
    ScaleRule as ScaleRule,
    Scheme as Scheme,
    get_scheme as get_scheme,
)
from .studies.compare import compare as compare
from .studies.comparison import Comparison as Comparison
from .tools.capture.capture import capture as capture
from .tools.checking.explaining import diagnose as diagnose, explain as explain
from .tools.checking.probing import identify as identify
from .tools.checking.tolerance import Tolerance as Tolerance, tolerance as tolerance
from .tools.checkpoints.reading import read_checkpoint as read_checkpoint
from .tools.choosing.ranking import Ranking as Ranking, rank_layers as rank_layers

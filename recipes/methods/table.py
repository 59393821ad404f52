"""Each method by its name in `config.METHODS`."""

from growkit.recipes.methods.adaptcl import AdaptCL
from growkit.recipes.methods.base import Method
from growkit.recipes.methods.ewc import EWC
from growkit.recipes.methods.joint import Joint
from growkit.recipes.methods.lwf import LwF
from growkit.recipes.methods.packnet import PackNet
from growkit.recipes.methods.pre_dfkd import PreDFKD
from growkit.recipes.methods.projected import Projected
from growkit.recipes.methods.routed import Routed
from growkit.recipes.methods.sgd import SGD
from growkit.recipes.methods.sparsegrow import SparseGrowMethod

METHOD_CLASSES: dict[str, type[Method]] = {
    "sgd": SGD,
    "ewc": EWC,
    "lwf": LwF,
    "pre-dfkd": PreDFKD,
    "packnet": PackNet,
    "adaptcl": AdaptCL,
    "sparsegrow": SparseGrowMethod,
    "sparsegrow-routed": Routed,
    "sparsegrow-projected": Projected,
    "joint": Joint,
}

"""Robust-training methods, one to a file. They use torch, and know nothing of Ray or ranks."""

from ray_ood.methods.afr import AFR
from ray_ood.methods.ail import AIL
from ray_ood.methods.ail_balanced import BalancedAIL
from ray_ood.methods.base import Method
from ray_ood.methods.coral import CORAL
from ray_ood.methods.correlation import Correlation
from ray_ood.methods.dann import DANN
from ray_ood.methods.dfr import DFR
from ray_ood.methods.dgbr import DGBR
from ray_ood.methods.erm import ERM, ClassBalancedERM, GroupBalancedERM
from ray_ood.methods.fishr import Fishr
from ray_ood.methods.group_dro import GroupDRO
from ray_ood.methods.irm import IRM
from ray_ood.methods.jigsaw import Jigsaw
from ray_ood.methods.jtt import JTT
from ray_ood.methods.logistic import Logistic
from ray_ood.methods.logit_adjustment import LogitAdjustment
from ray_ood.methods.mixup import Mixup
from ray_ood.methods.rcsv import RCSV
from ray_ood.methods.rcsv_u import RCSVU
from ray_ood.methods.swad import SWAD
from ray_ood.methods.vrex import VREx
from ray_ood.methods.wrm import WRM
from ray_ood.methods.xrm import XRM

METHODS: dict[str, type[Method]] = {
    "erm": ERM,
    "ermrs_y": ClassBalancedERM,
    "ermrs_yz": GroupBalancedERM,
    "rcsv": RCSV,
    "rcsv_u": RCSVU,
    "ail": AIL,
    "ail_balanced": BalancedAIL,
    "irm": IRM,
    "vrex": VREx,
    "group_dro": GroupDRO,
    "correlation": Correlation,
    "wrm": WRM,
    "dgbr": DGBR,
    "jigsaw": Jigsaw,
    "jtt": JTT,
    "dfr": DFR,
    "afr": AFR,
    "xrm": XRM,
    "logit_adjustment": LogitAdjustment,
    "logistic": Logistic,
    "coral": CORAL,
    "dann": DANN,
    "mixup": Mixup,
    "fishr": Fishr,
    "swad": SWAD,
}

"""Cells from the literature, written with the public interface only. Copy one to start your own."""

from .attentive_tree_lstm import attentive_tree_lstm
from .awd_lstm import awd_lstm
from .bahdanau import bahdanau
from .binary_tree_lstm import binary_tree_lstm
from .cfc import cfc
from .crf import crf
from .ctrnn import ctrnn
from .ea_lstm import ea_lstm
from .gated_delta import gated_delta
from .gru import gru
from .gru_d import gru_d
from .indrnn import indrnn
from .kalman import kalman
from .kda import kda
from .lif import lif
from .ligru import ligru
from .ln_gru import ln_gru
from .ln_lstm import ln_lstm
from .location_attention import location_attention
from .lru import lru
from .lstm import lstm
from .lstmp import lstmp
from .ltc import ltc
from .luong import luong
from .mamba import mamba
from .mamba2 import mamba2
from .min_gru import min_gru
from .mlstm import mlstm
from .mogrifier import mogrifier
from .on_lstm import on_lstm
from .rssm import rssm
from .rwkv7 import rwkv7
from .slstm import slstm
from .sru import sru
from .tree_gru import tree_gru
from .tree_lstm import tree_lstm
from .zoneout_lstm import zoneout_lstm

__all__ = [
    "attentive_tree_lstm",
    "awd_lstm",
    "bahdanau",
    "binary_tree_lstm",
    "cfc",
    "crf",
    "ctrnn",
    "ea_lstm",
    "gated_delta",
    "gru",
    "gru_d",
    "indrnn",
    "kalman",
    "kda",
    "lif",
    "ligru",
    "ln_gru",
    "ln_lstm",
    "location_attention",
    "lru",
    "lstm",
    "lstmp",
    "ltc",
    "luong",
    "mamba",
    "mamba2",
    "min_gru",
    "mlstm",
    "mogrifier",
    "on_lstm",
    "rssm",
    "rwkv7",
    "slstm",
    "sru",
    "tree_gru",
    "tree_lstm",
    "zoneout_lstm",
]

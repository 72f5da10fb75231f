from pretrain_engine.config.flag_policy import FIXED
from pretrain_engine.config.flags import megatron_flags
from pretrain_engine.config.keywords import KEYWORDS, megatron_arg
from pretrain_engine.config.table import TABLE
from scripts import keyword_reference
from scripts import megatron_flags as flag_table


def test_flag_table_is_megatrons_parser():
    assert flag_table.TABLE.read_text() == flag_table.render(), "run `make generated`"


def test_keyword_reference_is_the_declarations():
    assert keyword_reference.PAGE.read_text() == keyword_reference.render(), "run `make generated`"


def test_every_megatron_name_that_we_use_exists():
    args = {flag.arg for flag in megatron_flags().values()}
    assert {megatron_arg(name) for name in KEYWORDS} - {None} | FIXED.keys() <= args
    assert KEYWORDS.keys() <= TABLE.keys() <= KEYWORDS.keys() | args

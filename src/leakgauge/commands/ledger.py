from leakgauge.reporting.ledger_result import LedgerResult, data_set
from leakgauge.session.totals import data_sets

ARGUMENTS = ()


def ledger() -> LedgerResult:
    """Each data set that this account has spent privacy on: its runs, its total, and what remains."""
    return LedgerResult(tuple(data_set(*each) for each in data_sets()))

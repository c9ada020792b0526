"""The private records, the run folder and the ledger, behind one door."""

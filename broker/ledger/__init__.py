"""What was spent and decided: holds, budgets, ledger rows, the audit trail and reports."""

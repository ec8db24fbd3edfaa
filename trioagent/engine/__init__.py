"""The agent loop. It knows no tool by name, no provider and no database.

Read it in this order: `state` folds the log, `forms` says what comes next, `turn` does it.
"""

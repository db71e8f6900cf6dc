"""The trusted code: all that sees confidential records, and all that draws noise."""

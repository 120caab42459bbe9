"""Read what the clippers did: metrics, blame, log lines, histories, records and reports."""

"""What every layer needs: errors, budgets, jobs, threads, buffers and disk I/O."""

"""The ways in: `Engine` and the HTTP server, and the supervision of the scheduler behind them."""

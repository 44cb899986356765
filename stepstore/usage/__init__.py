"""Model calls: what each step asked of a provider, and what that cost.

`clients` watches the model clients and tells the running step's `meter`. `results` finds the
responses of clients that cannot be watched. `usage` and `hosted_tools` read what a response is
billed for. The `ledger` prices the calls and writes them.
"""

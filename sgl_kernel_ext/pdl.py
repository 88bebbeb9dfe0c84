"""The switch for programmatic dependent launch, which lets a kernel start before its predecessor ends.

Results must not depend on it, so a difference shows a race. Graphs keep the setting under which they were captured.
"""

enabled = True

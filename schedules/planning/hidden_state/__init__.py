"""Planning that counts on what the sensors will tell.

`planners` holds the schedules. `point_based` solves discrete problems (POMDPs), and `adaptive`
plans on learned parameters. `probing` is dual control of a linear plant with hidden modes, which
weighs its probes by `rollout`.
"""

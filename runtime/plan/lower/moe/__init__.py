"""The lowerings of MoE, QMoE and MoEGroupRouter, and of each route."""

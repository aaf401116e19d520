"""Pictures of graphs, beliefs and messages. Each function returns the axes that it drew on."""

from factorgraph.plots.beliefs import plot_belief, plot_convergence
from factorgraph.plots.drawing import draw
from factorgraph.plots.loops import plot_loop
from factorgraph.plots.messages import plot_message
from factorgraph.plots.residuals import plot_residuals

__all__ = ["draw", "plot_belief", "plot_convergence", "plot_loop", "plot_message", "plot_residuals"]

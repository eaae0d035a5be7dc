"""Uses a trained agent: acting, evaluation, video and export."""

"""Exports an agent as an ONNX model that maps raw observations to the environment's action space."""

import hashlib
import json
import os
import warnings
from importlib.metadata import version
from pathlib import Path

import torch

from noisyrl.errors import RunError, UsageError
from noisyrl.extras import require_extra
from noisyrl.framework.components.policy import Policy
from noisyrl.framework.config.layers import Overrides, make_override_layer
from noisyrl.framework.console import suppress_log_warnings
from noisyrl.framework.inference.agent import load
from noisyrl.framework.inference.onnx_module import PolicyModule
from noisyrl.framework.inference.onnx_verification import sample_observations, verify_model
from noisyrl.framework.networks.recurrent import STATE
from noisyrl.framework.runs.files import replace_atomically
from noisyrl.framework.runs.output_file import require_output_file
from noisyrl.framework.runs.reopen import load_weights
from noisyrl.framework.runs.run import Run

_EXAMPLE_BATCH_SIZE = 3
_ASSERTION_NODE = "observation_must_be_finite_and_its_categories_in_range"  # shown in runtime errors


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    checkpoint: str | int = "best",
    values: bool = False,
    probabilities: bool = False,
    overrides: Overrides = (),
    trust: bool = False,
) -> Path:
    """Writes `out`, or policy.onnx in the run directory, and returns its path. The model uses the mean weights.

    Args:
        values: also output the Q-value of each action, or else the state's value, in reward units.
        probabilities: also output the probability of each discrete action under the training policy.
    """
    require_extra("Exporting", "onnx", "onnxscript", "onnxruntime")
    file = Run(run).path / "policy.onnx" if out is None else Path(out).expanduser()
    require_output_file(file, (".onnx",))
    override_values = make_override_layer(overrides).values
    if unsupported := [key for key in override_values if key != "plugins"]:
        raise UsageError(f"{unsupported[0]} cannot be set for an export. Only plugins can, to locate a moved file.")
    policy = load(run, checkpoint, overrides=override_values | {"eval.noise": False}, trust=trust).policy
    module = PolicyModule(policy, ["values"] * values + ["probabilities"] * probabilities).eval()
    example = tuple(map(torch.from_numpy, sample_observations(policy, _EXAMPLE_BATCH_SIZE).values()))
    batch = torch.export.Dim("batch")
    # The exporter warns about torch's internal deprecations and optional packages.
    with suppress_log_warnings("torch.onnx"), warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                module,
                example,
                input_names=list(module.input_names.values()),
                output_names=module.output_names,
                verbose=False,
                dynamic_shapes=(tuple({0: batch} for _ in example),),
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            if names := [name for name in policy.memory if name != STATE]:
                cause += f" The file has no such state, so choose() may write to {names} only if self.exploring."
            raise RunError(f"This agent's policy cannot be exported to ONNX: {cause}") from error
    assert program is not None
    model = program.model_proto
    if any(graph_input.type.tensor_type.shape.dim[0].dim_value for graph_input in model.graph.input):
        raise RunError("This agent's policy or network fixes the batch size. Use x.shape[0] instead of len(x).")
    for node in model.graph.node:
        if node.op_type == "Gather" and any("InputAssertion" in entry.value for entry in node.metadata_props):
            node.name = _ASSERTION_NODE
        del node.metadata_props[:]  # contains tracebacks with local paths
    verify_model(model, policy, module)
    for key, value in _describe_model(Run(run), checkpoint, policy).items():
        model.metadata_props.add(key=key, value=value)
    with replace_atomically(file) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())
    return file


def _describe_model(run: Run, checkpoint: str | int, policy: Policy) -> dict[str, str]:
    """Omits the environment's kwargs and all paths, since the file is meant to be shared."""
    config = policy.blueprint.config
    return {
        "noisyrl.version": version("noisyrl"),
        "noisyrl.algorithm": config.algo.name,
        "noisyrl.env": config.env.id,
        "noisyrl.seed": str(config.train.seed),
        "noisyrl.checkpoint": str(checkpoint),
        "noisyrl.step": str(load_weights(run, checkpoint)["step"]),
        "noisyrl.config_sha256": hashlib.sha256((run.path / "config.yaml").read_bytes()).hexdigest(),
        "noisyrl.spaces": json.dumps(policy.blueprint.spaces.to_json()).replace("Infinity", "1e999"),
    }

"""Decodes each video, and compares its frames with the evaluated episodes."""

import json
import os
import sys

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
import toys
from PIL import Image, ImageSequence

import noisyrl
from noisyrl import RunError, UsageError
from noisyrl.envs.factory import make_factory
from noisyrl.envs.rendering import RenderingEnvFactory
from noisyrl.envs.spaces import Spaces
from noisyrl.framework.inference.video_file import convert_to_rgb, open_video_writer

pytestmark = pytest.mark.usefixtures("no_curves")


class BrightnessEnv(toys.Counter):
    """Takes no render mode. Its episodes last 2 to 5 steps, and its brightness is 40 times the step."""

    metadata = {"render_fps": 5}

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = 2 + self.episode % 4
        return result

    def render(self):
        return np.full((3, 5, 3), 40 * self.time / 255)


class InvertColours(gym.Wrapper):
    def __init__(self):
        super().__init__(BrightnessEnv())

    def render(self):
        return 1 - self.env.render()


def make_env_class(**attributes):
    return type("BrightnessEnv", (BrightnessEnv,), attributes)


def train(directory, env, **overrides):
    defaults = {"train__total_steps": 16, "train__engine": "eager", "eval__episodes": 0, "env__num_envs": 1}
    return toys.train(directory, "dqn", env, **defaults | overrides)


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), lambda: BrightnessEnv(), env__num_envs=2)


def decode_video(file):
    reader = imageio_ffmpeg.read_frames(file)
    metadata = next(reader)
    return metadata, np.array([np.frombuffer(frame, np.uint8).reshape(*metadata["size"][::-1], 3) for frame in reader])


def compute_expected_brightness(lengths):
    return [40 * time for length in lengths for time in range(length + 1)]


def test_an_mp4_contains_every_frame_of_every_evaluated_episode(trained_run, tmp_path):
    clip = noisyrl.record(trained_run, tmp_path / "a.mp4", 6, seed=3, env=BrightnessEnv)
    score = noisyrl.evaluate(trained_run, 6, seed=3, env=BrightnessEnv)
    assert sorted(zip(clip.returns, clip.lengths, strict=True)) == sorted(
        zip(score.returns, score.lengths, strict=True)
    )
    metadata, frames = decode_video(clip.path)
    assert (metadata["codec"], metadata["pix_fmt"][:7], metadata["fps"], metadata["size"]) == (
        "h264",
        "yuv420p",
        5,
        (400, 240),
    )
    np.testing.assert_allclose(frames.mean((1, 2, 3)), compute_expected_brightness(clip.lengths), atol=3)
    assert list(tmp_path.iterdir()) == [clip.path]


def test_a_gif_contains_the_frames_of_the_outermost_wrapper(trained_run, tmp_path):
    clip = noisyrl.record(trained_run, tmp_path / "-a b:%d.GIF", 2, env=InvertColours)
    with Image.open(clip) as gif:
        assert (gif.format, gif.size, gif.info["duration"], gif.info["loop"]) == ("GIF", (400, 240), 200, 0)
        brightness = [255 - np.mean(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    np.testing.assert_allclose(brightness, compute_expected_brightness(clip.lengths), atol=1)


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_an_environment_created_without_a_render_mode_is_recorded(tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Brightness-v0", gym.envs.registration.EnvSpec("Brightness-v0", BrightnessEnv))
    for name, env in {"id": "Brightness-v0", "function": lambda: gym.make("Acrobot-v1", max_episode_steps=2)}.items():
        clip = noisyrl.record(train(tmp_path / name, env), tmp_path / "a.mp4", 1, env=None if name == "id" else env)
        assert len(decode_video(clip.path)[1]) == clip.lengths[0] + 1


def test_an_infinite_episode_is_truncated_at_the_given_duration(trained_run, tmp_path):
    clip = noisyrl.record(
        trained_run,
        tmp_path / "a.mp4",
        seconds=2,
        env=make_env_class(reset=toys.Counter.reset, __init__=init_without_time_limit),
    )
    assert (len(decode_video(clip.path)[1]), clip.seconds, clip.returns) == (10, 2, [])


def init_without_time_limit(env):
    toys.Counter.__init__(env, length=-1)


@pytest.mark.parametrize(
    ("env_id", "env_count", "rate", "size"),
    [
        ("CartPole-v1", 4, 50, (600, 400)),  # the vector CartPole
        ("LunarLander-v3", 1, 50, (600, 400)),
        ("MinAtar/Breakout-v1", 1, 15, (400, 400)),
        ("MiniGrid-Empty-Random-5x5-v0", 1, 10, (480, 480)),
        ("FrozenLake-v1", 1, 4, (512, 512)),
        ("noisyrl/DeepSea-v0", 1, 8, (408, 408)),
        ("noisyrl/CartPole-v1", 4, 50, (600, 400)),
        ("noisyrl/Chain-v0", 1, 8, (400, 120)),
    ],
)
def test_each_environment_family_is_recorded(env_id, env_count, rate, size, tmp_path):
    wrappers = [{"name": "minigrid.wrappers:ImgObsWrapper"}] if "Grid" in env_id else []
    run = train(tmp_path, env_id, env__num_envs=env_count, env__wrappers=wrappers, eval__max_episode_steps=3)
    episodes = 8 if env_count > 1 else 3
    clip = noisyrl.record(run, tmp_path / "a.mp4", episodes)
    metadata, frames = decode_video(clip.path)
    assert (metadata["fps"], metadata["size"], len(frames)) == (rate, size, sum(clip.lengths) + episodes)
    assert sorted(clip.returns) == sorted(noisyrl.evaluate(run, episodes).returns)
    assert np.abs(frames.astype(np.int16) - frames[0]).max() > 50


def test_atari_colour_frames_match_the_observations():
    frames, factory = [], make_factory("ALE/Freeway-v5", {"img_height": 210, "img_width": 160, "maxpool": False})
    rendering_factory = RenderingEnvFactory(factory, lambda frame, rate: frames.append((frame.copy(), rate)))
    rendering_factory.env_index = 1
    batch, observations = rendering_factory.batch(Spaces.from_sample(rendering_factory.sample()), 2, step_cap=10), []
    batch.reset(np.random.SeedSequence(0))
    for actions in np.random.default_rng(0).integers(3, size=(15, 2)):
        observations.append(batch.result.observation["part0"][1].copy())
        if (result := batch.step(actions)).is_first[1]:
            observations.append(result.final_observation["part0"][1].copy())
    batch.close()
    screens, rates = zip(*frames, strict=True)
    assert set(rates) == {15}
    assert np.ptp(screens, axis=-1).max() > 100
    np.testing.assert_allclose(np.dot(screens, [0.299, 0.587, 0.114]), observations, atol=2)


def test_small_frames_are_upscaled_without_blur_and_padded_to_even_dimensions(tmp_path):
    checkerboard = np.indices((9, 7)).sum(0) % 2 == 0
    with open_video_writer(tmp_path / "a.mp4") as writer:
        writer.add_frame(checkerboard, 12.5)
    metadata, (frame,) = decode_video(tmp_path / "a.mp4")
    assert (metadata["size"], metadata["fps"]) == ((316, 406), 12.5)
    assert np.abs(frame[:405, :315, 0] - np.kron(checkerboard, np.full((45, 45), 255))).mean() < 3


@pytest.mark.parametrize(
    ("pixel", "expected"),
    [
        (np.float32([0, 0.2, 1]), [0, 51, 255]),
        (np.float64([0, 51, 300]), [0, 51, 255]),
        (np.float32([np.nan, -1, 1.01]), [0, 0, 255]),
        (np.int64([0, 1, 1]), [0, 1, 1]),
        (np.uint8([1, 2, 3, 4]), [1, 2, 3]),
        (np.uint8(7), [7, 7, 7]),
    ],
)
def test_frames_of_any_dtype_convert_to_uint8_rgb(pixel, expected):
    assert convert_to_rgb(np.array([[pixel]])).tolist() == [[expected]]


def test_recording_does_not_change_the_eval_commands_score(tmp_path, cli):
    run, before = train(tmp_path, "Acrobot-v1", eval__max_episode_steps=5), dict(os.environ)
    without_video = cli("eval", run.path, "--episodes", 2, "--json")
    with_video = cli("eval", run.path, "--episodes", 2, "--json", "--video", tmp_path / "a.mp4", "--video-seconds", 0.6)
    assert (with_video.status, json.loads(with_video.out)) == (0, json.loads(without_video.out))
    assert f"Wrote {tmp_path / 'a.mp4'}: 0.6 s, showing 1 of the 2 episodes in full.\n" in with_video.err
    assert len(decode_video(tmp_path / "a.mp4")[1]) == 9
    assert dict(os.environ) == before


def test_overrides_apply_to_the_clip_and_add_no_frames(tmp_path):
    overrides = ["env.kwargs.map_name=4x4", "env.info_keys=[prob]", "eval.max_episode_steps=1"]
    clip = noisyrl.record(train(tmp_path, "FrozenLake-v1"), tmp_path / "a.mp4", 2, overrides=overrides)
    assert (clip.lengths, len(decode_video(clip.path)[1])) == ([1, 1], 4)


def test_describe_reports_when_rendering_changed_the_episodes(trained_run, tmp_path):
    def render(env):
        env.length = 7
        return BrightnessEnv.render(env)

    env_class = make_env_class(render=render)
    clip = noisyrl.record(trained_run, tmp_path / "a.mp4", 1, env=env_class)
    assert "differ from the evaluated" in clip.describe(noisyrl.evaluate(trained_run, 1, env=env_class))


def render_until_failure(env):
    if env.time == 2:
        raise OSError("the renderer crashed")
    return BrightnessEnv.render(env)


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        ({"render": gym.Env.render}, UsageError, "no image in 'rgb_array' mode"),
        ({"render": lambda env: None}, UsageError, "no image in 'rgb_array' mode"),
        ({"metadata": {"render_modes": ["ansi"]}}, UsageError, r"is \['ansi'\]"),
        ({"render": lambda env: "|..o.|"}, UsageError, "it returned str"),
        ({"render": lambda env: np.zeros((3, 8, 8))}, UsageError, r"shape \(3, 8, 8\)"),
        ({"render": lambda env: np.zeros((8, 8 + env.time, 3))}, UsageError, "changed shape"),
        ({"render": render_until_failure}, OSError, "renderer crashed"),
        ({"metadata": {"render_fps": -1}}, RunError, "ffmpeg failed"),
    ],
)
def test_a_failure_raises_and_preserves_the_existing_file(trained_run, tmp_path, attributes, error, message):
    file = tmp_path / "a.mp4"
    file.write_text("existing")
    with pytest.raises(error, match=message):
        noisyrl.record(trained_run, file, 1, env=make_env_class(**attributes))
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "existing")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["a.avi"], "must end in .mp4 or .gif"),
        (["absent/a.mp4"], "Cannot write a video in absent"),
        (["directory.mp4"], "is a directory"),
        (["a.mp4", "--video-seconds", "0"], "positive number of seconds"),
    ],
)
def test_an_invalid_option_is_rejected_before_evaluation(trained_run, tmp_path, monkeypatch, cli, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "directory.mp4").mkdir()
    result = cli("eval", trained_run.path, "--video", *options)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


@pytest.mark.parametrize("module", ["imageio_ffmpeg", "pygame"])
def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch, module):
    run = train(tmp_path, "CartPole-v1")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=r"pip install 'noisyrl\[video\]'"):
        noisyrl.record(run, tmp_path / "a.gif")
    assert list(tmp_path.iterdir()) == [run.path]

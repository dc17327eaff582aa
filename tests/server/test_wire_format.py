"""The keys that clients, dashboards and settings files rely on, as release 1 spelled them.

Many are also the names of Python attributes, so a rename could change one unnoticed. Keys may be
added, but none may go.
"""

import pytest

from server.config.settings import Settings
from tests.support.generation import photo
from tests.support.running import encoded

REQUEST = {"prompt": "a red circle", "width": 64, "height": 64, "steps": 2, "seed": 1}
IMAGE = encoded(photo())

GENERATION_SETTINGS = """
    cfg_scale clip_skip count eta format height model negative_prompt preset prompt quality rng
    sampler scheduler seed steps vae_tiling width"""
MODEL_SETTINGS = """
    model diffusion_model clip_l clip_g t5xxl llm clip_vision vae tokenizer prediction zero_snr
    latent_scale chroma_t5_mask chroma_dit_mask chroma_mask_pad max_native_size"""
SERVER_SETTINGS = """
    upscaler models_dir models idle_unload model_turn lora_dir embeddings_dir controlnet_dir
    controlnet taesd photomaker lora_mode lora_cache_mb host port log_level log_format log_prompts
    api_keys cors_origins drain_seconds hang_seconds state_dir redis_url lease_seconds ray_address
    device place weights max_memory low_memory workers precision dtype flash_attention conv_direct
    tuned warmup_sizes threads max_batch job_ttl job_store_mb max_queue max_count max_steps max_size
    max_megapixels max_prompt_chunks max_loras max_controlnets max_frames max_body_mb"""
METRICS = """
    device_memory_bytes jobs_queued jobs_running jobs_taken_over_total jobs_total model_loads_total
    pass_rows pass_seconds queue_wait_seconds requests_total worker_memory_bytes
    worker_restarts_total workers_ready"""


def assert_keys(mapping, keys):
    assert set(keys.split()) - set(mapping) == set()


def test_a_txt2img_reply(front):
    reply = front.post(
        "/txt2img",
        **REQUEST,
        hires={"scale": 1.5},
        loras=[{"name": "hollow"}],
        controlnets=[{"image": IMAGE, "preprocessor": "canny"}],
    ).json()
    settings = reply["settings"]
    assert_keys(reply["images"][0], "data seed width height")
    assert_keys(reply["timings"], "total queue text_encoder controlnet diffusion vae_decode")
    assert_keys(settings, GENERATION_SETTINGS)
    assert_keys(settings["hires"], "width height steps strength upscaler")
    assert_keys(settings["loras"][0], "name weight text_weight")
    assert_keys(settings["controlnets"][0], "name strength start end mode preprocessor thresholds")


def test_img2img_and_upscale_replies(front):
    img2img = front.post("/img2img", **REQUEST, image=IMAGE).json()
    assert_keys(img2img["settings"], f"{GENERATION_SETTINGS} strength")
    assert_keys(img2img["timings"], "vae_encode")
    upscale = front.post("/upscale", image=IMAGE).json()
    assert_keys(upscale["settings"], "upscaler repeats scale format quality")


def test_a_job(front):
    url = front.post("/jobs", **REQUEST).headers["Location"]
    front.http.get(f"{url}/images/0?wait=1")
    job = front.http.get(url).json()
    front.http.delete(url)
    assert_keys(job, "id state position step steps progress settings error")
    assert_keys(job, "created started finished expires")
    assert_keys(job["result"], "images settings timings")


def test_devices(front):
    front.post("/txt2img", **REQUEST)  # another test may have left another model loaded
    status = front.http.get("/devices").json()
    [cpu] = [device for device in status["devices"] if device["name"] == "cpu"]
    [worker] = status["workers"]
    assert_keys(status, "unavailable upscaler queued")
    assert_keys(cpu, "description memory software")
    assert_keys(cpu["components"][0], "worker component")
    assert_keys(worker, "id pid state error device model family prediction fallbacks memory")
    assert_keys(worker, "threads jobs restarts")
    assert_keys(worker["placement"], "text_encoder diffusion vae controlnet")
    assert_keys(worker["weights"], "text_encoder diffusion vae controlnet")
    assert_keys(worker["precision"]["cpu"], "usual wide_range")
    assert_keys(worker["kernels"]["cpu"], "channels_last fused_attention winograd")
    assert_keys(worker["stages"], "text_encoder diffusion vae_encode vae_decode")
    assert_keys(worker["stages"]["diffusion"], "dtype attention convolution")


def test_models_and_adapters(front):
    listing = front.http.get("/models").json()
    demo = listing["models"][0]
    assert_keys(listing, "samplers schedulers")
    assert_keys(demo, "name error family description default workers parts size_multiple pinned")
    assert_keys(demo["defaults"], "steps cfg_scale sampler width height")
    adapters = front.http.get("/adapters").json()
    assert_keys(adapters, "loras embeddings controlnets decoders photomakers upscalers")


def test_metrics(front):
    lines = front.http.get("/metrics").text.splitlines()
    names = [line.split()[2] for line in lines if line.startswith("# TYPE")]
    assert_keys([name.removeprefix("latentd_") for name in names], METRICS)


def test_openapi_names(front):
    document = front.http.get("/openapi.json").json()
    schemas = document["components"]["schemas"]
    assert_keys(schemas, "Reply ImageReply JobSummary JobStatus JobList ProblemDetails FieldError")
    assert_keys(schemas, "ModelList ModelStatus Status DeviceStatus WorkerStatus Seat")
    assert document["paths"]["/txt2img"]["post"]["tags"] == ["pictures"]


def test_top_level_settings():
    assert_keys(Settings.model_fields, f"{MODEL_SETTINGS} {SERVER_SETTINGS}")


def test_nested_settings():
    settings = Settings(models={"a": {}}, workers=[{"device": "cpu"}]).model_dump()
    assert_keys(settings["workers"][0], "device placement weights")
    assert_keys(settings["models"]["a"], MODEL_SETTINGS)
    for table in ("defaults", "pinned"):
        fields = settings["models"]["a"][table]
        assert_keys(fields, "negative_prompt width height steps cfg_scale guidance")
        assert_keys(fields, "sampler scheduler flow_shift clip_skip")
    for table in ("place", "weights", "dtype", "flash_attention", "conv_direct"):
        assert_keys(settings[table], "text_encoders diffusion vae upscaler controlnet clip_vision")


def test_a_missing_key_is_noticed():
    with pytest.raises(AssertionError, match="seed"):
        assert_keys({"steps": 1}, "steps seed")

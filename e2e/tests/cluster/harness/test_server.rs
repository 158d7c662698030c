//! A runtime whose server is the stand-in of `e2e/support/server`. It runs on emulated GPUs.

use serde_json::json;

use super::assertions::text;
use super::environment::base_values;
use super::fault::Fault;
use super::kubectl::Kubectl;

/// Creates an `InferenceRuntime` of this name, which lasts until the result is dropped.
pub fn define_test_runtime(name: &str) -> Fault {
    let image = &base_values()["image"];
    let server = "/opt/mocks/warmset-test-server";
    let runtime = json!({
        "apiVersion": "warmset.dev/v1alpha1",
        "kind": "InferenceRuntime",
        "metadata": {"name": name},
        "spec": {
            "image": format!("localhost/warmset-mocks/warmset-worker:{}", text(&image["tag"])),
            "workloads": ["LlmInference"],
            "command": [server, "$(modelPath)", "$(port)", "$(gpus)"],
            "readinessPath": "/health",
            "concurrency": 8,
        },
    });
    Kubectl::system().apply(&runtime).unwrap();
    let name = format!("inferenceruntime/{name}");
    Fault::until_dropped(move || drop(Kubectl::system().run(&["delete", &name])))
}

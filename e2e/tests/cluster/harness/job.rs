//! An `InferenceJob`, as its user sees it.

use serde_json::{Value, json};

use super::assertions::{eventually, text};
use super::kubectl::Kubectl;

/// A job whose answers are short. Scenarios change what they need to.
pub fn manifest(name: &str, model: &str, prompts: &[&str]) -> Value {
    json!({
        "apiVersion": "warmset.dev/v1alpha1",
        "kind": "InferenceJob",
        "metadata": {"name": name},
        "spec": {
            "model": {"uri": model},
            "input": {"prompts": prompts},
            "parameters": {"maxTokens": 4, "temperature": 0},
        },
    })
}

/// A job at one moment.
#[derive(Debug)]
pub struct Job {
    pub status: Value,
}

impl Job {
    pub fn get(kubectl: &Kubectl, name: &str) -> Self {
        let status = kubectl.get(&["inferencejob", name])["status"].take();
        Self { status }
    }

    /// Waits for a state on the job's way, and fails at once if the job ends without it.
    #[track_caller]
    pub fn once(kubectl: &Kubectl, name: &str, what: &str, is_so: impl Fn(&Self) -> bool) -> Self {
        let what = format!("the job {name} {what}");
        let poll = || Self::get(kubectl, name);
        let job = eventually(&what, poll, |job| is_so(job) || job.has_ended());
        assert!(is_so(&job), "expected that {what}: {:#}", job.status);
        job
    }

    pub fn is(&self, phase: &str) -> bool {
        self.status["phase"] == phase
    }

    fn has_ended(&self) -> bool {
        self.is("Succeeded") || self.is("Failed")
    }

    pub fn condition(&self, kind: &str) -> &Value {
        let mut conditions = self.status["conditions"].as_array().into_iter().flatten();
        let found = conditions.find(|condition| condition["type"] == kind);
        found.unwrap_or(&Value::Null)
    }

    /// Its attempts, except those whose pod kubelet rejected. That can happen just after another pod
    /// has left the GPU.
    pub fn begun(&self) -> Vec<&Value> {
        let attempts = self.status["attempts"].as_array().into_iter().flatten();
        (attempts.filter(|attempt| attempt["reason"] != "WorkerNotStarted")).collect()
    }

    /// The reason for which the first of those attempts ended.
    pub fn first_end(&self) -> Option<&str> {
        self.begun().first()?["reason"].as_str()
    }

    /// The only one of those attempts.
    #[track_caller]
    pub fn attempt(&self) -> &Value {
        let begun = self.begun();
        assert_eq!(begun.len(), 1, "{:#}", self.status["attempts"]);
        begun[0]
    }

    #[track_caller]
    pub fn worker(&self) -> &str {
        text(&self.attempt()["worker"])
    }

    #[track_caller]
    pub fn gpu(&self) -> &str {
        text(&self.attempt()["gpus"][0])
    }

    #[track_caller]
    pub fn answer(&self, index: usize) -> &str {
        text(&self.status["results"][index]["text"])
    }
}

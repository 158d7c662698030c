//! An `InferenceJob`, as its user sees it.

use serde_json::{Value, json};

use super::{Kubectl, eventually, text};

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
        let look = || Self::get(kubectl, name);
        let job = eventually(&what, look, |job| is_so(job) || job.has_ended());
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

    /// Its one attempt. A scenario that expects a retry reads `status` itself.
    #[track_caller]
    pub fn attempt(&self) -> &Value {
        let attempts = &self.status["attempts"];
        assert_eq!(attempts.as_array().map(Vec::len), Some(1), "{attempts:#}");
        &attempts[0]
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

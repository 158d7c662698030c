//! kubectl, in one namespace. The most frequent requests skip the program and use [`api`].

use std::thread;
use std::time::Duration;

use serde_json::Value;

use super::assertions::eventually;
use super::{api, shell};

const READ_RETRIES: usize = 40;
const RETRY_PAUSE: Duration = Duration::from_millis(300);

#[derive(Clone)]
pub struct Kubectl {
    pub namespace: String,
}

impl Kubectl {
    /// In the chart's namespace. It serves for cluster-scoped objects too.
    pub fn system() -> Self {
        let namespace = "warmset-system".to_owned();
        Self { namespace }
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> String {
        // A read can fail briefly, such as when a node or a container has only just started.
        let is_read = matches!(arguments[0], "get" | "logs" | "events");
        for _ in 0..if is_read { READ_RETRIES } else { 0 } {
            match self.attempt(arguments) {
                Ok(output) => return output,
                Err(_) => thread::sleep(RETRY_PAUSE),
            }
        }
        shell::run("kubectl", &self.scoped(arguments))
    }

    pub fn attempt(&self, arguments: &[&str]) -> Result<String, String> {
        shell::attempt("kubectl", &self.scoped(arguments), "")
    }

    /// Runs `kubectl apply` itself, so an error is the one that a user would read.
    pub fn apply(&self, manifest: &Value) -> Result<String, String> {
        self.apply_text(&manifest.to_string())
    }

    pub fn apply_text(&self, manifests: &str) -> Result<String, String> {
        let arguments = self.scoped(&["apply", "--filename=-"]);
        shell::attempt("kubectl", &arguments, manifests)
    }

    /// Applies a merge patch.
    pub fn patch(&self, resource: &str, name: &str, patch: &Value) -> Result<(), String> {
        if api::patch(&self.namespace, resource, name, patch).is_some() {
            return Ok(());
        }
        let patch = format!("--patch={patch}");
        (self.attempt(&["patch", resource, name, "--type=merge", &patch])).map(drop)
    }

    #[track_caller]
    pub fn get(&self, what: &[&str]) -> Value {
        if let Some(found) = api::get(&self.namespace, what) {
            return found;
        }
        let json = self.run(&[&["get", "--output=json"], what].concat());
        serde_json::from_str(&json).expect("kubectl prints JSON")
    }

    #[track_caller]
    pub fn list(&self, what: &[&str]) -> Vec<Value> {
        serde_json::from_value(self.get(what)["items"].take()).expect("a list has items")
    }

    /// Waits until a pod or a node, written as `pod/NAME` or `node/NAME`, is ready.
    #[track_caller]
    pub fn await_ready(&self, object: &str) {
        let is_ready = || is_ready(&self.get(&[object]));
        eventually(&format!("{object} is ready"), is_ready, |&is| is);
    }

    fn scoped<'a>(&'a self, arguments: &[&'a str]) -> Vec<&'a str> {
        [&["--namespace", &self.namespace], arguments].concat()
    }
}

/// Whether a pod or a node has the `Ready` condition.
pub fn is_ready(object: &Value) -> bool {
    let conditions = object["status"]["conditions"].as_array().into_iter();
    (conditions.flatten()).any(|it| it["type"] == "Ready" && it["status"] == "True")
}

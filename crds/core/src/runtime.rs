//! An external runtime: a server that speaks the `OpenAI` protocol, in an image of its own.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::limits::{MAX_LOG_LINE_BYTES, MAX_LOG_LINES};
use crate::{
    Components, Failure, Parameters, Placeholder, Priority, Reason, ResponseFormat, Workload, text,
};

/// How to start a server, and what it can do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Runtime {
    /// The server's image, which is used unchanged. It runs as user 65532, and can write only to /tmp
    /// and /dev/shm.
    pub image: String,
    /// `IfNotPresent`, Always or Never. Default: as for any pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_pull_policy: Option<String>,
    /// The program and its arguments, with placeholders such as $(modelPath) and $(port). No shell
    /// reads them. An argument whose placeholder has no value is left out; if it is the placeholder
    /// alone, so is the option before it.
    pub command: Vec<String>,
    /// Variables for the server, with placeholders as in command. Every tenant can read them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// The workloads that it serves.
    pub workloads: Vec<Workload>,
    /// Answers a GET with 200 once the model is loaded. Default: /health.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub readiness_path: Option<String>,
    /// The most requests that it is sent at once, from 1 to 4096. Default: 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub concurrency: Option<u32>,
    /// The host memory of its pod, such as 32Gi. Default: that of the chart's workers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<String>,
    /// The size of /dev/shm, such as 2Gi. What is used of it counts as memory. Default: 64Mi.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared_memory: Option<String>,
    /// How a model's need for GPU memory is found. Default: from its files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub footprint: Option<FootprintRule>,
    /// Texts that mean that the server ran out of memory, when its log or its reply holds one as it
    /// fails. Case does not count. Default: "out of memory".
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub oom_patterns: Vec<String>,
    /// Fields of a request that the server would accept and ignore, such as seed. A request or a
    /// job that sets one is refused.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unsupported_fields: Vec<String>,
    /// Roles of chat messages that the server does not know, each with the role to send in its place.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub role_aliases: BTreeMap<String, String>,
    /// Whether it can keep part of a model in host memory, up to half of its pod's. Its jobs may then
    /// be given a GPU that is too small, as the last choice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub can_offload: Option<bool>,
    /// The longest that it may take to be ready, once the model is on disk. Default: 900.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_seconds: Option<u32>,
    /// It has hung once it has answered neither a request nor its readiness path for this long.
    /// Default: 120.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hang_seconds: Option<u32>,
    /// The time limit of one request at Normal priority, not counting its wait in the server's
    /// queue. Default: 600.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_seconds: Option<u32>,
    /// Whether the server's output is copied to the pod's log. Some servers print prompts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub show_log: Option<bool>,
}

/// How a model's need for GPU memory is found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FootprintRule {
    /// Files, the default, works it out before anything is fetched. Measured takes what the server
    /// holds once it has run, and rules out no GPU until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<FootprintSource>,
    /// For Files: the share of the files' size that the weights take. Default: 100.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights_percent: Option<u32>,
    /// For Files: what the server needs beside the weights, in MiB. Default: 1024.
    #[serde(
        default,
        rename = "overheadMiB",
        skip_serializing_if = "Option::is_none"
    )]
    pub overhead_mib: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FootprintSource {
    #[default]
    Files,
    Measured,
}

impl Runtime {
    pub fn readiness_path(&self) -> &str {
        self.readiness_path.as_deref().unwrap_or("/health")
    }

    pub fn concurrency(&self) -> usize {
        self.concurrency.unwrap_or(1).max(1) as usize
    }

    pub fn oom_patterns(&self) -> impl Iterator<Item = &str> {
        let default = self.oom_patterns.is_empty().then_some("out of memory");
        self.oom_patterns.iter().map(String::as_str).chain(default)
    }

    pub fn supports(&self, field: &str) -> bool {
        !self.unsupported_fields.iter().any(|name| name == field)
    }

    pub fn can_offload(&self) -> bool {
        self.can_offload == Some(true)
    }

    pub fn start_seconds(&self) -> u32 {
        self.start_seconds.unwrap_or(900)
    }

    pub fn hang_seconds(&self) -> u32 {
        self.hang_seconds.unwrap_or(120)
    }

    /// The time limit of one request.
    pub fn request_timeout_seconds(&self, priority: Priority) -> u32 {
        let [own, normal] = [priority, Priority::Normal].map(Priority::request_timeout_seconds);
        let scaled = u64::from(self.request_seconds.unwrap_or(normal)) * u64::from(own);
        (scaled.div_ceil(normal.into()).try_into()).unwrap_or(u32::MAX)
    }

    /// Whether its command or its variables have the placeholder.
    pub fn takes(&self, placeholder: Placeholder) -> bool {
        let spelling = placeholder.to_string();
        (self.command.iter().chain(self.env.values())).any(|text| text.contains(&spelling))
    }
}

impl Parameters {
    /// Those that are set, as the fields of a request to a runtime's server.
    pub fn request_fields(&self) -> impl Iterator<Item = (&'static str, Value)> {
        let stop = Some(&self.stop).filter(|stop| !stop.is_empty());
        let format = (self.response_format.as_ref()).map(ResponseFormat::to_request);
        let fields = [
            ("max_tokens", json!(self.max_tokens)),
            ("temperature", json!(self.temperature)),
            ("top_p", json!(self.top_p)),
            ("seed", json!(self.seed)),
            ("stop", json!(stop)),
            ("response_format", json!(format)),
        ];
        fields.into_iter().filter(|(_, value)| !value.is_null())
    }
}

impl FootprintRule {
    /// The weights and the overhead, in bytes, if the files' size decides them.
    pub fn terms(&self, file_bytes: u64) -> Option<[u64; 2]> {
        let percent = self.weights_percent.unwrap_or(100).into();
        let overhead_bytes = u64::from(self.overhead_mib.unwrap_or(1024)) << 20;
        (self.from.unwrap_or_default() == FootprintSource::Files)
            .then(|| [file_bytes.saturating_mul(percent) / 100, overhead_bytes])
    }
}

/// The runtime that a task runs on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Serving {
    /// The name of the `InferenceRuntime`.
    pub name: String,
    /// Its spec, as it was when the task was made.
    pub spec: Runtime,
    /// The job's placement.components.
    #[serde(default, skip_serializing_if = "Components::is_default")]
    pub components: Components,
    /// Whether the GPU was chosen though it is too small for the model.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub offloads: bool,
}

/// The last time that a runtime's server failed, whether or not the work went on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RuntimeFault {
    /// The cause, as one CamelCase word.
    pub reason: Reason,
    /// The cause and its fix, in words.
    pub message: String,
    /// The last 20 lines of a server that failed to start. Later lines could quote a request, so
    /// they are not kept.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub log: Vec<String>,
}

impl RuntimeFault {
    pub fn new(failure: Failure, mut log: Vec<String>) -> Self {
        let Failure { reason, message } = failure.bounded();
        log.drain(..log.len().saturating_sub(MAX_LOG_LINES));
        for line in &mut log {
            *line = text::one_line(line, MAX_LOG_LINE_BYTES);
        }
        Self {
            reason,
            message,
            log,
        }
    }

    pub fn failure(&self) -> Failure {
        Failure::new(self.reason.clone(), &self.message)
    }

    pub(crate) fn bounded(self) -> Self {
        Self::new(self.failure(), self.log)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_faults_log_is_its_last_lines_short_and_printable() {
        let log = (0..100).map(|n| format!("{n}\x1b[2J{}", "é".repeat(MAX_LOG_LINE_BYTES)));
        let fault = RuntimeFault::new(Failure::new(Reason::RuntimeCrashed, "x"), log.collect());
        assert_eq!(fault.log.len(), MAX_LOG_LINES);
        assert!(fault.log[MAX_LOG_LINES - 1].starts_with("99 [2J"));
        assert!(fault.log.iter().all(|l| l.len() <= MAX_LOG_LINE_BYTES));
    }
}

//! An external runtime: a server that speaks the `OpenAI` protocol, in an image of its own.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::limits::{MAX_LOG_LINE_BYTES, MAX_LOG_LINES};
use crate::{
    Components, Failure, ParserRule, Parsers, Placeholder, Priority, Reason, Workload, text,
};

/// How to start a server, and what it can do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Runtime {
    /// The server's image, which is used unchanged. It runs as user 65532, and can write only to
    /// /tmp and /dev/shm.
    pub image: String,
    /// The image's pull policy: `IfNotPresent`, Always or Never. Default: the same as for any pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_pull_policy: Option<String>,
    /// The program and its arguments, with placeholders such as $(modelPath) and $(port). They are
    /// not run through a shell. An argument is left out if its placeholder has no value. If the
    /// placeholder is the whole argument, the option before it is left out too. $(if:name) adds no
    /// text, so it makes an argument depend on whether $(name) has a value.
    pub command: Vec<String>,
    /// Environment variables for the server, which may use the same placeholders as command. Every
    /// tenant can read them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// The workloads that the server can run.
    pub workloads: Vec<Workload>,
    /// The HTTP path that returns 200 once the model is loaded. Default: /health.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub readiness_path: Option<String>,
    /// The maximum number of requests sent to the server at once, from 1 to 4096. Default: 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub concurrency: Option<u32>,
    /// The pod's memory limit, such as 32Gi, for a job that sets no resources.memory. Default: the
    /// chart's limit for workers, raised to what hostMemory estimates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<String>,
    /// How to estimate the host memory that the server needs for a model. Default: no estimate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_memory: Option<HostMemoryRule>,
    /// The size of /dev/shm for each GPU of a worker, such as 2Gi. The part in use counts toward
    /// the pod's memory. Default: 64Mi.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared_memory: Option<String>,
    /// How to estimate the GPU memory that a model needs. Default: from the size of its files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub footprint: Option<FootprintRule>,
    /// If the server fails and its log or its reply contains one of these strings, the failure
    /// counts as out of memory. Matching ignores case. Default: "out of memory".
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub oom_patterns: Vec<String>,
    /// Request fields that the server would silently ignore, such as seed. A request or a job that
    /// sets one is refused.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unsupported_fields: Vec<String>,
    /// Maps each chat role that the server does not know to the role that is sent instead.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub role_aliases: BTreeMap<String, String>,
    /// Whether the server can offload part of a model to host memory, using up to half of the pod's
    /// memory. If so, a job may be placed on a GPU that is too small, as a last resort.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub can_offload: Option<bool>,
    /// Whether the server reads GGUF files. If not, a job that has one is not sent to it as the
    /// default runtime. Default: true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reads_gguf: Option<bool>,
    /// The values of $(toolParser) and $(reasoningParser). Each comes from the first rule that
    /// applies to the model and names one, unless the job sets it in model.parsers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parsers: Vec<ParserRule>,
    /// The hosts from which a request's images, audio and video may be fetched. Default: none, so
    /// each must be a data URL or a file in the job's storage.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub media_hosts: Vec<String>,
    /// How the server moves its model to host memory and back. Default: it cannot, so it is stopped
    /// when its worker needs another model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sleep: Option<Sleep>,
    /// How long the server may take to become ready, once the model is on disk. Default: 900.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_seconds: Option<u32>,
    /// The server counts as hung if it answers neither a request nor its readiness path for this
    /// long. Default: 120.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hang_seconds: Option<u32>,
    /// The time limit for one request at Normal priority, not counting time in the server's queue.
    /// Default: 600.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_seconds: Option<u32>,
    /// Whether the server's output is copied to the pod's log. Some servers print prompts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub show_log: Option<bool>,
}

/// How a server sleeps and wakes. It is used only if the command or the environment has $(sleep).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Sleep {
    /// The HTTP path to which a POST makes the server free its GPU memory, such as /sleep?level=1.
    pub path: String,
    /// The HTTP path to which a POST makes the server ready again, such as `/wake_up`.
    pub wake_path: String,
}

/// How to estimate the host memory that a server needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HostMemoryRule {
    /// The memory that the server needs whatever its model, in MiB.
    #[serde(default, rename = "baseMiB")]
    pub base_mib: u32,
    /// The memory that it needs for each of its GPUs, in MiB.
    #[serde(default, rename = "perGpuMiB")]
    pub per_gpu_mib: u32,
    /// The memory that it needs to load the weights, as a percentage of their size.
    #[serde(default)]
    pub weights_percent: u32,
}

impl HostMemoryRule {
    /// What one server needs while it is awake on GPUs. On CPU slots it also holds the model.
    pub fn bytes(self, weight_bytes: u64, gpus: usize) -> u64 {
        let fixed_mib = u64::from(self.base_mib) + u64::from(self.per_gpu_mib) * gpus as u64;
        let loading_bytes = weight_bytes.saturating_mul(self.weights_percent.into()) / 100;
        loading_bytes.saturating_add(fixed_mib << 20)
    }
}

/// How to estimate the GPU memory that a model needs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FootprintRule {
    /// Files estimates it from the size of the files, before any download. Measured uses what the
    /// server held when it last ran the model, and rules out no GPU until then. Default: Files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<FootprintSource>,
    /// For Files, the memory that the weights take, as a percentage of the files' size. Default:
    /// 100.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights_percent: Option<u32>,
    /// For Files, the memory that the server needs in addition to the weights, in MiB. Default:
    /// 1024.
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

    pub fn reads_gguf(&self) -> bool {
        self.reads_gguf != Some(false)
    }

    /// Whether the runtime's command or environment uses the placeholder.
    pub fn takes(&self, placeholder: Placeholder) -> bool {
        let spellings = [placeholder.to_string(), placeholder.as_condition()];
        (self.command.iter().chain(self.env.values()))
            .any(|text| spellings.iter().any(|spelling| text.contains(spelling)))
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

/// The external runtime that a task runs on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Serving {
    /// The name of the `InferenceRuntime`.
    pub name: String,
    /// The runtime's spec at the time that the task was created.
    pub spec: Runtime,
    /// The job's placement.components.
    #[serde(default, skip_serializing_if = "Components::is_default")]
    pub components: Components,
    /// The job's model.parsers.
    #[serde(default, skip_serializing_if = "Parsers::is_default")]
    pub parsers: Parsers,
    /// True if the GPU is too small for the model, so that the server must offload part of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub offloads: bool,
}

/// The last failure of an external runtime's server, whether or not the job recovered from it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RuntimeFault {
    /// The cause, as one CamelCase word.
    pub reason: Reason,
    /// A description of the cause and its fix.
    pub message: String,
    /// The first error and the last log lines of a server that failed to start. The log of a server that has started
    /// is not kept, because it could quote a request.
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

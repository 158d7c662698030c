//! Turns the symptoms of a failing server into a reason.

use std::time::{Duration, Instant};

use warmset_core::{Failure, Reason, RuntimeFault};
use warmset_wire::Device;

use super::launch::Launch;
use super::server::Server;

/// A dying server's sockets close before it can be seen to have died.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

pub enum Symptom {
    Exited,
    NotReady,
    /// It has said nothing, or only that it is busy.
    Silent,
    /// It could not answer even the simplest request. The text continues a sentence that starts with
    /// "the server".
    Broken(String),
    /// A response or the log contained this pattern.
    OutOfMemory(String),
}

/// Stops the server, and says what happened to it. Its log counts from `since`, which is `None` if it was
/// never ready and so has had no request.
pub fn diagnose(
    mut server: Server,
    launch: &Launch,
    symptom: Symptom,
    since: Option<Instant>,
) -> RuntimeFault {
    let exit = server.exit_within(match symptom {
        Symptom::Broken(_) => EXIT_TIMEOUT,
        _ => Duration::ZERO,
    });
    server.stop();
    let pattern = match &symptom {
        Symptom::OutOfMemory(pattern) => Some(pattern.clone()),
        _ => server.log.oom_since(since.unwrap_or(server.started)),
    };
    let (reason, what) = match (pattern, exit, symptom) {
        _ if server.was_oom_killed() => (
            Reason::HostOutOfMemory,
            "was killed for passing its pod's memory limit: raise spec.resources.memory".to_owned(),
        ),
        (Some(pattern), ..) => out_of_memory(&launch.devices[0], &pattern),
        (None, Some(exit), _) if since.is_none() => (
            Reason::RuntimeNotStarted,
            format!("ended before it was ready ({exit}): check that it runs this model"),
        ),
        (None, Some(exit), _) => (Reason::RuntimeCrashed, format!("ended ({exit})")),
        (None, None, Symptom::NotReady) => (
            Reason::RuntimeNotStarted,
            format!(
                "did not answer {} with 200 within {} s: check the runtime's readinessPath and \
                 startSeconds, and that it listens on 127.0.0.1",
                launch.runtime.readiness_path(),
                launch.runtime.start_seconds()
            ),
        ),
        (None, None, Symptom::Broken(what)) => (Reason::RuntimeMalfunction, what),
        (None, None, _) => (
            Reason::RuntimeHung,
            format!(
                "took or answered nothing for {} s: if it is only slow, raise the runtime's hangSeconds",
                launch.runtime.hang_seconds()
            ),
        ),
    };
    // Anyone who can view a job reads its status, and a server that has had requests may print them.
    let (log, advice) = match (since, launch.runtime.show_log) {
        (None, _) => (
            server.log.last_lines(),
            "its last lines are in status.runtimeFault.log",
        ),
        (Some(_), Some(true)) => (Vec::new(), "its output is in the worker's log"),
        (Some(_), _) => (
            Vec::new(),
            "to see its output, which may quote requests, set the runtime's showLog",
        ),
    };
    let message = format!("the server {what}; {advice}");
    RuntimeFault::new(Failure::new(reason, message), log)
}

fn out_of_memory(device: &Device, pattern: &str) -> (Reason, String) {
    let (reason, fix) = match device {
        Device::Cpu => (Reason::HostOutOfMemory, "a higher spec.resources.memory"),
        Device::Gpu { .. } => (Reason::CudaOutOfMemory, "a larger GPU"),
    };
    let what = format!("said {pattern:?}: it takes a smaller model, context or request, or {fix}");
    (reason, what)
}

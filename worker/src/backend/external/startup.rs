//! Starts a server's process, and says why if it never becomes ready.

use std::time::Duration;

use warmset_core::{Failure, Reason, Report, RuntimeFault};
use warmset_storage::CancelToken;

use super::diagnosis::{Symptom, diagnose};
use super::executor::block_on;
use super::launch::Launch;
use super::server::Server;
use crate::task::TaskError;

/// Starts a server, and waits until it has loaded its model.
pub fn start_server(
    launch: &Launch,
    cancel: &CancelToken,
    report: &mut Report,
) -> Result<Server, TaskError> {
    let mut server = Server::spawn(launch).map_err(|error| {
        let program = launch.runtime.command.first().map_or("", String::as_str);
        let message = format!(
            "cannot start {program:?} in the runtime's image ({error}): fix the runtime's command"
        );
        let failure = Failure::new(Reason::RuntimeNotStarted, message);
        record(RuntimeFault::new(failure, Vec::new()), report)
    })?;
    let timeout = Duration::from_secs(launch.runtime.start_seconds().into());
    let ready = block_on(server.client.clone().wait_until_ready(), || {
        let is_alive = server.exit_within(Duration::ZERO).is_none();
        let may_wait = is_alive && server.started.elapsed() <= timeout && cancel.check().is_ok();
        may_wait.then_some(()).ok_or(())
    });
    if ready.is_ok() {
        return Ok(server);
    }
    cancel.check()?;
    Err(record(diagnose(server, launch, Symptom::NotReady, None), report).into())
}

pub fn record(fault: RuntimeFault, report: &mut Report) -> Failure {
    report.runtime_fault.insert(fault.into()).failure()
}

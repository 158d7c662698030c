//! Starts a server, and waits until it has loaded its model.

use std::time::Duration;

use warmset_core::{Failure, Reason, RuntimeFault};
use warmset_storage::CancelToken;

use super::fault::{Symptom, diagnose};
use super::server::Server;
use super::tasks::{Aborting, POLL, TASKS};
use super::{Launch, Stopped};

pub fn ready_server(launch: &Launch, cancel: &CancelToken) -> Result<Server, Stopped> {
    let mut server = Server::spawn(launch).map_err(|error| {
        let program = launch.runtime.command.first().map_or("", String::as_str);
        let message = format!(
            "cannot start {program:?} in the runtime's image ({error}): fix the runtime's command"
        );
        let failure = Failure::new(Reason::RuntimeNotStarted, message);
        Stopped::Failed(RuntimeFault::new(failure, Vec::new()))
    })?;
    let client = server.client.clone();
    let readiness = Aborting(TASKS.spawn(async move {
        while !client.is_ready().await {
            tokio::time::sleep(5 * POLL).await;
        }
    }));
    let patience = Duration::from_secs(launch.runtime.start_seconds().into());
    while !readiness.0.is_finished() {
        if server.exit_within(Duration::ZERO).is_some() || server.started.elapsed() > patience {
            let fault = diagnose(server, launch, Symptom::NotReady, None);
            return Err(Stopped::Failed(fault));
        }
        cancel.sleep(POLL)?;
    }
    Ok(server)
}

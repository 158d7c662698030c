//! The worker's end of the socket. Every call blocks.

use std::io::BufReader;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use crate::{Error, OLDEST_PROTOCOL, PROTOCOL, TaskId, ToPlugin, ToWorker, frame};

/// How long a worker waits between two attempts to connect.
pub const RECONNECT_INTERVAL: Duration = Duration::from_millis(200);

/// A plugin that takes this long to answer `Hello`, or to read a message, is assumed to be dead.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Connects to the plugin and exchanges greetings. `tasks` are those that the worker holds.
pub fn connect(socket: &Path, tasks: Vec<TaskId>) -> Result<(Sender, Receiver), Error> {
    let stream = UnixStream::connect(socket)?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let mut receiver = Receiver(BufReader::new(stream.try_clone()?));
    let mut sender = Sender(stream);

    sender.send(&ToPlugin::Hello {
        protocol: PROTOCOL,
        tasks,
    })?;
    match receiver.receive()? {
        ToWorker::Welcome { protocol } if (OLDEST_PROTOCOL..=PROTOCOL).contains(&protocol) => {
            sender.0.set_read_timeout(None)?;
            Ok((sender, receiver))
        }
        ToWorker::Refuse { message } => Err(Error::Refused(message)),
        _ => Err(Error::Handshake),
    }
}

/// The sending half of a connection. Dropping it hangs up, which also wakes the [`Receiver`].
#[derive(Debug)]
pub struct Sender(UnixStream);

impl Sender {
    /// After an error, drop the sender and connect again.
    pub fn send(&mut self, message: &ToPlugin) -> Result<(), Error> {
        frame::write(&mut self.0, message)
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        // It fails only if the plugin has hung up already.
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// The receiving half of a connection.
#[derive(Debug)]
pub struct Receiver(BufReader<UnixStream>);

impl Receiver {
    /// Waits for the plugin's next message. After an error, connect again.
    pub fn receive(&mut self) -> Result<ToWorker, Error> {
        frame::read(&mut self.0)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;
    use std::thread;

    use super::*;

    /// Connects to a plugin that answers `Hello` with `reply`, and also returns the plugin's end.
    fn greet(reply: ToWorker) -> (Result<(Sender, Receiver), Error>, UnixStream) {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("plugin.sock");
        let listener = UnixListener::bind(&socket).unwrap();
        let plugin = thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            let hello = frame::read(&mut BufReader::new(&stream)).unwrap();
            assert!(matches!(hello, ToPlugin::Hello { protocol, .. } if protocol == PROTOCOL));
            frame::write(&mut stream, &reply).unwrap();
            stream
        });
        (connect(&socket, vec![]), plugin.join().unwrap())
    }

    #[test]
    fn dropping_the_sender_wakes_the_receiver() {
        let (connection, _plugin) = greet(ToWorker::Welcome { protocol: PROTOCOL });
        let (sender, mut receiver) = connection.unwrap();
        let reading = thread::spawn(move || receiver.receive());
        drop(sender);
        assert!(matches!(reading.join().unwrap(), Err(Error::Closed)));
    }

    #[test]
    fn a_refusal_carries_the_plugins_words() {
        let message = "too old".to_owned();
        let (connection, _plugin) = greet(ToWorker::Refuse { message });
        assert!(matches!(connection, Err(Error::Refused(words)) if words == "too old"));
    }

    #[test]
    fn a_protocol_that_was_not_offered_is_turned_down() {
        let protocol = PROTOCOL + 1;
        let (connection, _plugin) = greet(ToWorker::Welcome { protocol });
        assert!(matches!(connection, Err(Error::Handshake)));
    }
}

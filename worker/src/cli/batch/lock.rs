//! Keeps two commands from working on one output.
//!
//! On one machine the lock is an abstract Unix socket. It needs no file, and ends with its process.
//! Other machines and containers see a lease in the working folder, which its holder renews. They
//! watch it for a change, so no two clocks have to agree.

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};
use std::{fs, process};

use anyhow::{Context, Error, Result, anyhow, ensure};
use warmset_batch::{Job, short_digest};
use warmset_core::IfExists;
use warmset_storage::{CancelToken, Fault, Location, StorageError};

const RENEW_INTERVAL: Duration = Duration::from_secs(2);
/// A lease that does not change for this long has lost its holder.
const LEASE_DURATION: Duration = Duration::from_secs(10);
const WATCH_INTERVAL: Duration = Duration::from_millis(250);
const MAX_LEASE_BYTES: u64 = 256;

pub struct Lock {
    output: String,
    lease: Lease,
    /// The lease that a command which has ended left behind.
    expired: Option<Vec<u8>>,
    renewal: Option<(CancelToken, JoinHandle<()>)>,
    _socket: UnixDatagram,
}

/// Its file holds the socket, the run and the number of the renewal.
#[derive(Clone)]
struct Lease {
    file: Location,
    /// The same for commands that compete for one socket, and for no others.
    socket_id: String,
    holder: String,
    is_lost: Arc<AtomicBool>,
}

impl Lock {
    /// Fails if another command has the output. Nothing is written until [`Self::hold`].
    pub fn take(job: &Job) -> Result<Self> {
        let output = job.output.to_string();
        let folder = job.output.parent().identity().unwrap_or_default();
        let name = format!("warmset-{}", short_digest(format!("{folder}/{}", job.id)));
        let bound =
            SocketAddr::from_abstract_name(&name).and_then(|at| UnixDatagram::bind_addr(&at));
        let socket = match bound {
            Err(error) if error.kind() == ErrorKind::AddrInUse => return Err(in_use(&output)),
            bound => bound.context("cannot make the Unix socket that locks the output")?,
        };
        let run_id = short_digest(format!("{} {:?}", process::id(), SystemTime::now()));
        let socket_id = socket_id(&name).unwrap_or_else(|| run_id.clone());
        let mut lock = Self {
            output,
            lease: Lease {
                file: job.working_folder.join("lock"),
                holder: format!("{socket_id} {run_id}"),
                socket_id,
                is_lost: Arc::default(),
            },
            expired: None,
            renewal: None,
            _socket: socket,
        };
        lock.wait_for_expiry()?;
        Ok(lock)
    }

    /// Writes the lease, and renews it until [`Self::release`].
    pub fn hold(&mut self) -> Result<()> {
        self.wait_for_expiry()?;
        let if_exists = match self.expired {
            Some(_) => IfExists::Replace,
            None => IfExists::Fail,
        };
        match self.lease.write(0, if_exists) {
            // After a lost reply, the lease that exists is this command's own.
            Err(error) if error.fault == Fault::Exists => {
                ensure!(self.lease.is_own()?, in_use(&self.output));
            }
            written => written?,
        }
        let stop = CancelToken::default();
        let (lease, stopped) = (self.lease.clone(), stop.clone());
        self.renewal = Some((stop, thread::spawn(move || lease.renew_until(&stopped))));
        Ok(())
    }

    /// Fails if the last renewal found that another command has taken the lease.
    pub fn check(&self) -> Result<()> {
        ensure!(
            !self.lease.is_lost.load(Ordering::Relaxed),
            "this command has lost its lock on the output {}: the working folder was removed, or \
             another command took over while this one was paused or cut off",
            self.output
        );
        Ok(())
    }

    /// As [`Self::check`], but it reads the lease now.
    pub fn confirm(&self) -> Result<()> {
        self.lease.is_own()?;
        self.check()
    }

    /// Stops renewing the lease, and returns whether it is still this command's.
    pub fn release(&mut self) -> bool {
        let Some((stop, renewal)) = self.renewal.take() else {
            return false;
        };
        stop.cancel();
        renewal.join().is_ok() && self.lease.is_own() == Ok(true)
    }

    fn wait_for_expiry(&mut self) -> Result<()> {
        let found = self.lease.read()?;
        // This command has the socket, so one that had it before has ended.
        let is_from_elsewhere =
            |found: &Vec<u8>| !found.starts_with(self.lease.socket_id.as_bytes());
        if found != self.expired && found.as_ref().is_some_and(is_from_elsewhere) {
            tracing::info!(
                "the output was locked on another machine or in another container; waiting up to \
                 {LEASE_DURATION:?} to see whether that command still runs"
            );
            let started = Instant::now();
            while started.elapsed() < LEASE_DURATION {
                thread::sleep(WATCH_INTERVAL);
                ensure!(self.lease.read()? == found, in_use(&self.output));
            }
        }
        self.expired = found;
        Ok(())
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // A lease that cannot be removed expires.
        if self.release() && self.lease.file.remove().is_ok() {
            self.lease.file.parent().remove_if_empty();
        }
    }
}

impl Lease {
    fn read(&self) -> Result<Option<Vec<u8>>, StorageError> {
        self.file.read_start(MAX_LEASE_BYTES)
    }

    fn write(&self, renewal: u64, if_exists: IfExists) -> Result<(), StorageError> {
        let text = format!("{} {renewal}\n", self.holder);
        (self.file).put(&self.file.parent(), if_exists, text.as_bytes())
    }

    fn is_own(&self) -> Result<bool, StorageError> {
        let is_own = (self.read()?).is_some_and(|found| found.starts_with(self.holder.as_bytes()));
        self.is_lost.fetch_or(!is_own, Ordering::Relaxed);
        Ok(is_own)
    }

    fn renew_until(&self, stop: &CancelToken) {
        let mut renewal = 0;
        while stop.sleep(RENEW_INTERVAL).is_ok() {
            renewal += 1;
            // If storage fails, the batch itself reports it.
            match self.is_own() {
                Ok(true) => drop(self.write(renewal, IfExists::Replace)),
                Ok(false) => return,
                Err(_) => {}
            }
        }
    }
}

/// An abstract socket's name is unique within one network namespace of one running kernel.
fn socket_id(name: &str) -> Option<String> {
    let kernel = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = fs::read_link("/proc/self/ns/net").ok()?;
    let namespace = namespace.display();
    Some(short_digest(format!("{kernel} {namespace} {name}")))
}

fn in_use(output: &str) -> Error {
    anyhow!(
        "another command is writing the output {output}; wait for it to end, stop it, or name \
         another output"
    )
}

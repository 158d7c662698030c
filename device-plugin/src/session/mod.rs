//! The plugin's conversation with one worker. [`warmset_wire`] defines the protocol.
//!
//! A worker is identified by its namespace and its pod's name. A [`Session`] knows that identity, the
//! worker's tasks and its models, and nothing about any GPU. It does no I/O: [`WorkerSocket`] carries
//! its messages.

mod connection;
pub mod relay;
mod socket;
pub mod state;
#[cfg(test)]
mod tests;
mod watchdog;

pub use connection::Event;
pub use relay::EndedTask;
pub use socket::WorkerSocket;
pub use state::Session;

//! From an input line to a request that is ready to be answered.

use std::sync::Arc;

use warmset_batch::Indexed;
use warmset_core::Failure;
use warmset_openai::{Envelope, Recipient, Rejection};

use super::Translator;

pub struct Reader<R> {
    pub job_id: Arc<str>,
    pub translate: Translator<R>,
    pub rejection: Option<Failure>,
}

/// A line that has been read.
pub struct Ticket<R> {
    pub recipient: Recipient,
    pub request: Result<R, Rejection>,
}

impl<R> Reader<R> {
    pub fn read(&self, position: u64, request: &Indexed) -> Ticket<R> {
        let (custom_id, prepared) = match &self.rejection {
            // Parsing the whole line may be what crashes the worker.
            Some(failure) => (
                Envelope::salvage_custom_id(&request.line.bytes),
                Err(Rejection::line("request_crashed_worker", &failure.message)),
            ),
            None => match self.prepare(request) {
                Ok((custom_id, prepared)) => (Some(custom_id), Ok(prepared)),
                Err(rejection) => (request.line.custom_id(), Err(rejection)),
            },
        };
        Ticket {
            recipient: Recipient {
                batch: Arc::clone(&self.job_id),
                position,
                line_number: Some(request.line.number),
                custom_id,
            },
            request: prepared,
        }
    }

    /// Returns the request's `custom_id` too.
    fn prepare(&self, request: &Indexed) -> Result<(String, R), Rejection> {
        let envelope = request.line.open()?;
        let custom_id = envelope.custom_id()?.to_owned();
        if let Some(first) = request.first_use {
            let message = format!("line {first} has the same 'custom_id'; give each line its own");
            return Err(Rejection::line("duplicate_custom_id", message));
        }
        Ok((custom_id, (self.translate)(envelope)?))
    }
}

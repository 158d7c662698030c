//! Implements [`Backend`] for a running server.

use serde_json::{Value, json};
use warmset_batch::Tally;
use warmset_core::Report;
use warmset_openai::Rejection;
use warmset_storage::CancelToken;

use super::request::{Request, Response};
use super::supervisor::Supervisor;
use crate::backend::interface::{Answer, Backend, Outcome, Preprocessor};
use crate::task::{RequestOptions, TaskError, TaskQueue};

pub struct External<'a> {
    pub supervisor: &'a mut Supervisor,
    pub queue: &'a TaskQueue,
}

impl Backend for External<'_> {
    type Request = Request;

    fn begin(&mut self, options: &RequestOptions) -> Preprocessor<Request> {
        let (launch, options) = (self.supervisor.launch.clone(), options.clone());
        Preprocessor::new(true, move |line| Request::new(line, &options, &launch))
    }

    fn has_capacity(&mut self) -> bool {
        self.supervisor.has_capacity()
    }

    fn submit(&mut self, id: u64, request: Request) -> Result<(), Rejection> {
        self.supervisor.submit(id, request);
        Ok(())
    }

    fn step(
        &mut self,
        cancel: &CancelToken,
        report: &mut Report,
    ) -> Result<Vec<(u64, Outcome)>, TaskError> {
        let ended = self.supervisor.step(cancel, report);
        let ended = ended.inspect_err(|_| self.queue.set_residency(Vec::new(), 0))?;
        let outcomes = ended.into_iter().map(|(id, it)| (id, it.map(answer)));
        Ok(outcomes.collect())
    }

    fn new_text(&mut self, mut on_text: impl FnMut(u64, &str)) {
        (self.supervisor.new_text()).for_each(|(id, text)| on_text(id, &text));
    }

    fn abort(&mut self, is_unwanted: impl Fn(u64) -> bool) {
        self.supervisor.abort(is_unwanted);
    }
}

fn answer(Response { mut body, files }: Response) -> Answer {
    const COUNTS: [&str; 2] = ["prompt_tokens", "completion_tokens"];
    let [read, written] = COUNTS.map(|name| body.get("usage")?.get(name)?.as_u64());
    // These counts are parsed again when the line is read back, so only numbers may stay.
    match body.get_mut("usage") {
        Some(Value::Object(usage)) => {
            usage.retain(|name, it| it.is_u64() || !COUNTS.contains(&&**name));
        }
        _ => drop(body.shift_remove("usage")),
    }
    let file_bytes: usize = files.iter().map(|file| file.bytes.len()).sum();
    Answer {
        tally: Tally::answer(read.unwrap_or(0), written.unwrap_or(0)),
        bytes: serde_json::to_vec(&body).map_or(0, |bytes| bytes.len()) + file_bytes,
        render: Box::new(move |recipient, model, urls| {
            body.insert("model".into(), json!(model.name));
            body.insert("system_fingerprint".into(), json!(model.revision));
            for (index, url) in urls.iter().enumerate() {
                // Images are listed in `data`. A video is the whole response.
                match body
                    .get_mut("data")
                    .and_then(|data| data.get_mut(index)?.as_object_mut())
                {
                    Some(image) => image.insert("url".into(), json!(url)),
                    None => body.insert("url".into(), json!(url)),
                };
            }
            recipient.relay(&body)
        }),
        files,
    }
}

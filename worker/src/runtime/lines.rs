//! A service as the answerer of a batch's lines.

use std::time::Duration;

use serde_json::{Value, json};
use warmset_batch::Tally;
use warmset_core::Parameters;
use warmset_openai::{Recipient, Rejection};

use super::call::{Answer, Api, Call, Draft, Ended, Refusal};
use super::service::Service;
use crate::batch::{Answerer, Outcome, Terms, Translator, Unwritten};

impl Answerer for Service {
    type Request = Call;
    type Shape = Api;
    type Ended = Ended;

    fn translator(&self, terms: &Terms) -> Translator<Call> {
        let (workload, defaults): (_, Parameters) = (terms.workload, terms.parameters.clone());
        let (runtime, sampling) = (self.launch.runtime.clone(), self.launch.sampling);
        Box::new(move |envelope| {
            let (url, body) = envelope.into_request()?;
            Draft::of_line(workload, &url, body?, &defaults)?.for_runtime(&runtime, sampling)
        })
    }

    fn has_cores_to_spare(&self) -> bool {
        true
    }

    fn has_room(&self) -> bool {
        self.has_room()
    }

    fn is_idle(&self) -> bool {
        self.is_idle()
    }

    fn begin(&mut self, id: u64, call: Call, limit: Option<Duration>) -> Result<Api, Rejection> {
        let api = call.api;
        self.enqueue(id, call, limit);
        Ok(api)
    }

    fn abort(&mut self, is_unwanted: impl Fn(u64) -> bool) {
        self.abort(is_unwanted);
    }

    fn id_of(ended: &Ended) -> u64 {
        ended.id
    }

    fn outcome(ended: Ended, api: Api, _: &Recipient) -> Outcome {
        match ended.outcome {
            Ok(answer) => Outcome::Answered(unwritten(answer, api)),
            Err(Refusal::TimedOut) => Outcome::TimedOut,
            Err(Refusal::Failed(what)) => Outcome::Rejected(Rejection::line(
                "server_error",
                format!("the runtime's server answers other requests, but for this one it {what}"),
            )),
            Err(Refusal::Said {
                status,
                code,
                param,
                message,
            }) => Outcome::Rejected(Rejection::relayed(status, code, param, &message)),
        }
    }
}

fn unwritten(answer: Answer, api: Api) -> Unwritten {
    let [read, written] = answer.tokens();
    let Answer { mut body, files } = answer;
    // Whoever reads the line back counts these.
    match body.get_mut("usage") {
        Some(Value::Object(usage)) => usage.retain(|name, count| {
            count.is_u64() || !matches!(&**name, "prompt_tokens" | "completion_tokens")
        }),
        _ => drop(body.shift_remove("usage")),
    }
    Unwritten {
        tally: Tally::answer(read, written),
        expected_bytes: serde_json::to_vec(&body).map_or(0, |bytes| bytes.len()),
        files,
        write: Box::new(move |recipient, model, urls| {
            body.insert("model".into(), json!(model.name));
            body.insert("system_fingerprint".into(), json!(model.revision));
            for (index, url) in urls.iter().enumerate() {
                match api {
                    Api::Images => body["data"][index]["url"] = json!(url),
                    _ => drop(body.insert("url".into(), json!(url))),
                }
            }
            recipient.relay(&body)
        }),
    }
}

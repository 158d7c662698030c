//! A chat's answer as server-sent events, put together as if it had come whole.

use reqwest::Response;
use reqwest::header::CONTENT_TYPE;
use serde_json::{Map, Value, json};

use super::{MAX_REPLY_BYTES, RangeRetries, failure_in, too_long};
use crate::runtime::call::OnText;

pub fn is_one(reply: &Response) -> bool {
    let kind = reply.headers().get(CONTENT_TYPE);
    kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

#[derive(Default)]
struct Gathered {
    text: String,
    finish_reason: Value,
    usage: Value,
}

pub async fn gather(
    mut reply: Response,
    on_text: &OnText,
) -> Result<Map<String, Value>, RangeRetries> {
    let (mut gathered, mut line) = (Gathered::default(), Vec::new());
    while let Some(block) = reply.chunk().await? {
        for part in block.split_inclusive(|&byte| byte == b'\n') {
            line.extend(part);
            if line.ends_with(b"\n") {
                gathered.add(&line, on_text)?;
                line.clear();
            }
        }
        if line.len() + gathered.text.len() > MAX_REPLY_BYTES {
            return Err(too_long(MAX_REPLY_BYTES));
        }
    }
    if gathered.finish_reason.is_null() {
        return Err(RangeRetries::failed("broke off its answer"));
    }
    let message = json!({"content": gathered.text});
    let choices = json!([{"message": message, "finish_reason": gathered.finish_reason}]);
    let fields = [
        ("choices".into(), choices),
        ("usage".into(), gathered.usage),
    ];
    Ok(fields.into_iter().collect())
}

impl Gathered {
    fn add(&mut self, line: &[u8], on_text: &OnText) -> Result<(), RangeRetries> {
        let data = line.strip_prefix(b"data:").map(<[u8]>::trim_ascii);
        let Some(data) = data.filter(|&data| data != b"[DONE]") else {
            return Ok(());
        };
        let event: Value = serde_json::from_slice(data)
            .map_err(|_| RangeRetries::failed("sent an event that is not JSON"))?;
        if !event["error"].is_null() {
            return Err(failure_in(&event));
        }
        let choice = &event["choices"][0];
        if let Some(text) = choice["delta"]["content"].as_str() {
            on_text(text);
            self.text += text;
        }
        for (kept, sent) in [
            (&mut self.finish_reason, &choice["finish_reason"]),
            (&mut self.usage, &event["usage"]),
        ] {
            if !sent.is_null() {
                kept.clone_from(sent);
            }
        }
        Ok(())
    }
}

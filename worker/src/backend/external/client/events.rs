//! Collects a chat's server-sent events into the response that it would have had without streaming.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use eventsource_stream::{EventStreamError, Eventsource};
use futures::{StreamExt, stream};
use reqwest::Response;
use reqwest::header::CONTENT_TYPE;
use serde_json::{Value, json};

use super::response::{MAX_BODY_BYTES, SendError, check_no_error};
use crate::backend::external::request::{Body, Wants};
use crate::backend::external::response::Transcript;

/// The text that has arrived since it was last taken. Its clones share it.
#[derive(Clone, Default)]
pub struct NewText(Arc<Mutex<String>>);

impl NewText {
    pub fn take(&self) -> String {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn push(&self, text: &str) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) += text;
    }
}

pub fn is_stream(response: &Response) -> bool {
    let kind = response.headers().get(CONTENT_TYPE);
    kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

pub async fn collect(
    response: Response,
    wants: Wants,
    new_text: &NewText,
) -> Result<Body, SendError> {
    // The text so far, and the bytes that have arrived since the last whole event.
    let held_bytes = &AtomicUsize::new(0);
    let blocks = stream::try_unfold(response, |mut response| async move {
        let block = response.chunk().await?;
        let new_bytes = block.as_ref().map_or(0, Bytes::len);
        if held_bytes.fetch_add(new_bytes, Ordering::Relaxed) + new_bytes > MAX_BODY_BYTES {
            return Err(SendError::too_large(MAX_BODY_BYTES));
        }
        Ok(block.zip(Some(response)))
    });
    // The parser panics on a leading byte-order mark, and drops a last event that has no blank line
    // after it. So the mark is removed, and the stream is put between blank lines.
    let blocks = blocks.enumerate().map(|(index, block)| match block {
        Ok(first) if index == 0 && first.starts_with("\u{feff}".as_bytes()) => Ok(first.slice(3..)),
        block => block,
    });
    let blank = || stream::iter([Ok(Bytes::from("\n\n"))]);
    let mut events = pin!(blank().chain(blocks).chain(blank()).eventsource());
    let (mut text, mut finish_reason, mut usage) = (String::new(), Value::Null, Value::Null);
    let mut transcript = wants.reasoning_in_text.then(Transcript::default);
    let malformed = || SendError::failed("sent an event that is not JSON");
    while let Some(event) = events.next().await {
        let data = match event {
            Ok(event) => event.data,
            Err(EventStreamError::Transport(error)) => return Err(error),
            Err(_) => return Err(malformed()),
        };
        if data.trim() == "[DONE]" {
            continue;
        }
        let event = serde_json::from_str(&data).map_err(|_| malformed())?;
        check_no_error(&event)?;
        let choice = &event["choices"][0];
        let content = choice["delta"]["content"].as_str().unwrap_or_default();
        let whole = transcript.as_mut().map(|it| it.add(&choice["delta"]));
        let delta = whole.as_deref().unwrap_or(content);
        new_text.push(delta);
        text += delta;
        held_bytes.store(text.len(), Ordering::Relaxed);
        for (kept, sent) in [
            (&mut finish_reason, &choice["finish_reason"]),
            (&mut usage, &event["usage"]),
        ] {
            if !sent.is_null() {
                kept.clone_from(sent);
            }
        }
    }
    if finish_reason.is_null() {
        return Err(SendError::failed("broke off its answer"));
    }
    let choices = json!([{"message": {"content": text}, "finish_reason": finish_reason}]);
    let fields = [("choices".into(), choices), ("usage".into(), usage)];
    Ok(Body::from_iter(fields))
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn collected(events: String) -> (Result<Value, String>, String) {
        let (response, new_text) = (axum::http::Response::new(events), NewText::default());
        let outcome = match collect(response.into(), Wants::default(), &new_text).await {
            Ok(body) => Ok(body["choices"][0].clone()),
            Err(SendError::Failed { what, .. }) => Err(what),
            Err(SendError::Rejected(_) | SendError::Busy(_)) => panic!("a stream can only fail"),
        };
        (outcome, new_text.take())
    }

    fn event(choice: &Value) -> String {
        format!("data: {}\r\n\r\n", json!({"choices": [choice]}))
    }

    #[tokio::test]
    async fn a_stream_is_one_answer_unless_it_is_cut_off_malformed_or_too_large() {
        let start = event(&json!({"delta": {"content": "où"}})) + ": a comment\n\n";
        let end = event(&json!({"delta": {"content": "?"}, "finish_reason": "stop"}));
        let choice = json!({"message": {"content": "où?"}, "finish_reason": "stop"});
        let whole = collected(format!("{start}{end}data: [DONE]\n\n")).await;
        assert_eq!(whole, (Ok(choice), "où?".into()));
        let marked = collected(format!("\u{feff}{start}{}", end.trim_end())).await;
        assert_eq!(marked, whole);

        for (rest, cause) in [
            (String::new(), "broke off"),
            ("data: <html>\n\n".into(), "not JSON"),
            ("data: {\"error\": 1}\n\n".into(), "reported an error"),
            (" ".repeat(MAX_BODY_BYTES), "more than the limit"),
        ] {
            let what = collected(format!("{start}{rest}")).await.0.unwrap_err();
            assert!(what.contains(cause), "{what}");
        }
    }
}

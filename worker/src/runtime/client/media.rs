//! Images, which come in the reply, and videos, which are waited for and then fetched.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::Response;
use serde_json::Value;
use tokio::time::sleep;
use warmset_batch::Attachment;

use super::{
    Client, MAX_MEDIA_BYTES, MAX_REPLY_BYTES, RangeRetries, accepted, list_in, object, read,
};
use crate::runtime::call::{Answer, Api};
use crate::runtime::tasks::TASKS;

const POLL: Duration = Duration::from_millis(200);

pub async fn images(reply: Response) -> Result<Answer, RangeRetries> {
    let mut body = object(reply, MAX_MEDIA_BYTES).await?;
    let take = |image: &mut Value| {
        let encoded = image.as_object_mut()?.shift_remove("b64_json")?;
        attachment(BASE64_STANDARD.decode(encoded.as_str()?).ok()?)
    };
    let files: Option<_> = list_in(&mut body, "data")?.iter_mut().map(take).collect();
    let files =
        files.ok_or_else(|| RangeRetries::failed("sent no PNG, JPEG or WebP in 'b64_json'"))?;
    Ok(Answer { body, files })
}

pub async fn video(client: &Client, reply: Response) -> Result<Answer, RangeRetries> {
    let mut body = object(reply, MAX_REPLY_BYTES).await?;
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    let id = (body.get("id").and_then(Value::as_str))
        .filter(|id| !id.is_empty() && id.bytes().all(is_plain))
        .ok_or_else(|| RangeRetries::failed("gave the video no 'id'"))?;
    let video = Ordered {
        url: client.url(&format!("{}/{id}", Api::Videos.path())),
        client,
    };
    loop {
        match body.get("status").and_then(Value::as_str) {
            Some("completed") => break,
            Some("queued" | "in_progress") => sleep(POLL).await,
            _ => return Err(RangeRetries::failed("did not complete the video")),
        }
        body = object(video.get("").await?, MAX_REPLY_BYTES).await?;
    }
    let file = attachment(read(video.get("/content").await?, MAX_MEDIA_BYTES).await?);
    let files = vec![file.ok_or_else(|| RangeRetries::failed("sent no MP4 or WebM as the video"))?];
    Ok(Answer { body, files })
}

/// A video that the server keeps, or works on, until this is dropped.
struct Ordered<'a> {
    client: &'a Client,
    url: String,
}

impl Ordered<'_> {
    async fn get(&self, part: &str) -> Result<Response, RangeRetries> {
        loop {
            match accepted(self.client.http.get(format!("{}{part}", self.url))).await {
                // Starting again would lose the work so far.
                Err(RangeRetries::Busy(_)) => sleep(POLL).await,
                Err(RangeRetries::Refused(_)) => {
                    return Err(RangeRetries::failed("has lost the video"));
                }
                outcome => return outcome,
            }
        }
    }
}

impl Drop for Ordered<'_> {
    fn drop(&mut self) {
        let request = self.client.http.delete(&self.url);
        let request = request.timeout(self.client.settings.patience);
        TASKS.spawn(async { request.send().await.map(drop) });
    }
}

/// A file's first bytes give its extension, so the server has no say in a path.
fn attachment(bytes: Vec<u8>) -> Option<Attachment> {
    let has = |at: usize, mark: &[u8]| bytes.get(at..).is_some_and(|rest| rest.starts_with(mark));
    let kinds: [(_, _, &[u8]); 5] = [
        ("png", 0, b"\x89PNG"),
        ("jpg", 0, b"\xff\xd8\xff"),
        ("webp", 8, b"WEBP"),
        ("mp4", 4, b"ftyp"),
        ("webm", 0, b"\x1a\x45\xdf\xa3"),
    ];
    let (extension, ..) = kinds.into_iter().find(|&(_, at, mark)| has(at, mark))?;
    Some(Attachment { extension, bytes })
}

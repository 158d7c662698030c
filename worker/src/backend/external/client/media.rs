//! Images, which come in the response, and videos, which are polled for and then fetched.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;
use warmset_batch::Attachment;

use super::response::{MAX_BODY_BYTES, SendError, list_in, read, read_object, send};
use crate::backend::external::executor::EXECUTOR;
use crate::backend::external::request::Api;
use crate::backend::external::response::Response;

const MAX_MEDIA_BYTES: usize = 512 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub async fn images(response: reqwest::Response) -> Result<Response, SendError> {
    let mut body = read_object(response, MAX_MEDIA_BYTES).await?;
    let take = |image: &mut Value| {
        let encoded = image.as_object_mut()?.shift_remove("b64_json")?;
        attachment(BASE64_STANDARD.decode(encoded.as_str()?).ok()?)
    };
    let files: Option<_> = list_in(&mut body, "data")?.iter_mut().map(take).collect();
    let files =
        files.ok_or_else(|| SendError::failed("sent no PNG, JPEG or WebP in 'b64_json'"))?;
    Ok(Response::with_files(Api::Images, body, files))
}

pub async fn video(
    response: reqwest::Response,
    http: &reqwest::Client,
    videos_url: &str,
    timeout: Duration,
) -> Result<Response, SendError> {
    let mut body = read_object(response, MAX_BODY_BYTES).await?;
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    let id = (body.get("id").and_then(Value::as_str))
        .filter(|id| !id.is_empty() && id.bytes().all(is_plain))
        .ok_or_else(|| SendError::failed("gave the video no 'id'"))?;
    let url = format!("{videos_url}/{id}");
    let video = Video { http, url, timeout };
    loop {
        match body.get("status").and_then(Value::as_str) {
            Some("completed") => break,
            Some("queued" | "in_progress") => tokio::time::sleep(POLL_INTERVAL).await,
            _ => return Err(SendError::failed("did not complete the video")),
        }
        body = read_object(video.get("").await?, MAX_BODY_BYTES).await?;
    }
    let file = attachment(read(video.get("/content").await?, MAX_MEDIA_BYTES).await?);
    let files = vec![file.ok_or_else(|| SendError::failed("sent no MP4 or WebM as the video"))?];
    Ok(Response::with_files(Api::Videos, body, files))
}

/// A video on the server. Dropping this deletes it there, whether or not it is finished.
struct Video<'a> {
    http: &'a reqwest::Client,
    url: String,
    timeout: Duration,
}

impl Video<'_> {
    /// A busy server is asked again, because starting afresh would lose the work so far.
    async fn get(&self, suffix: &str) -> Result<reqwest::Response, SendError> {
        let retries = ConstantBuilder::new().with_delay(POLL_INTERVAL);
        let get = || send(self.http.get(format!("{}{suffix}", self.url)));
        let is_busy = |error: &SendError| matches!(error, SendError::Busy(_));
        match get.retry(retries.without_max_times()).when(is_busy).await {
            Err(SendError::Rejected(_)) => Err(SendError::failed("has lost the video")),
            outcome => outcome,
        }
    }
}

impl Drop for Video<'_> {
    fn drop(&mut self) {
        let request = self.http.delete(&self.url).timeout(self.timeout);
        EXECUTOR.spawn(async { request.send().await.map(drop) });
    }
}

/// The extension comes from the file's first bytes, so the server has no say in a path.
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

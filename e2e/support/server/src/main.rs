//! A stand-in for a runtime's server, which starts at once and loads no model.
//!
//! Each answer is the server's `$(gpus)` and its `CUDA_VISIBLE_DEVICES`, so it shows where it was
//! made. A prompt that is the UUID of one of those GPUs is never answered, which holds a job there.

use std::env;
use std::future::pending;
use std::net::Ipv4Addr;

use anyhow::{Result, bail};
use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::{get, post};
use serde_json::{Value, json};
use tokio::net::TcpListener;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().collect();
    let [_, _model, port, gpus] = &arguments[..] else {
        bail!("usage: warmset-test-server MODEL PORT GPUS");
    };
    let (gpus, visible) = (gpus.clone(), env::var("CUDA_VISIBLE_DEVICES")?);
    let complete = post(move |body: String| async move {
        let request: Value = serde_json::from_str(&body).unwrap_or_default();
        if visible.split(',').any(|uuid| request["prompt"] == uuid) {
            pending::<()>().await;
        }
        let reply = completion(&format!("{gpus} {visible}"));
        ([(CONTENT_TYPE, "application/json")], reply.to_string())
    });
    let routes = Router::new()
        .route("/health", get(async || ()))
        .route("/v1/completions", complete.clone())
        .route("/v1/chat/completions", complete);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.parse()?)).await?;
    Ok(axum::serve(listener, routes).await?)
}

/// It has the fields of both kinds of completion.
fn completion(text: &str) -> Value {
    let message = json!({"role": "assistant", "content": text});
    json!({
        "choices": [{"index": 0, "text": text, "message": message, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    })
}

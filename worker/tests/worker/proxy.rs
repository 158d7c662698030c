//! The hub and S3, behind a proxy that wants a password and shows a certificate of its own.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{self, AsyncBufReadExt, AsyncWriteExt, BufStream};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;
use warmset_test_s3::{Keys, Server};
use warmset_test_tools::program;

use crate::sandbox::{Sandbox, TINY};
use crate::tasks::requests;

const CREDENTIALS: &str = "warmset:hunter2";

/// Writes an authority's certificate to `folder/trusted`, and returns a server that it vouches for.
fn certify(folder: &Path) -> TlsAcceptor {
    fs::create_dir(folder.join("trusted")).unwrap();
    for details in [
        "-subj /CN=authority -keyout ca.key -out trusted/ca.pem",
        "-subj /CN=proxy -keyout proxy.key -out proxy.pem -CA trusted/ca.pem -CAkey ca.key \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ] {
        let mut openssl = Command::new(program("openssl"));
        openssl.args(["req", "-x509", "-noenc", "-newkey", "ed25519"]);
        openssl.args(details.split(' ')).current_dir(folder);
        let output = openssl.output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    let certificate = CertificateDer::from_pem_file(folder.join("proxy.pem")).unwrap();
    let key = PrivateKeyDer::from_pem_file(folder.join("proxy.key")).unwrap();
    #[expect(deprecated, reason = "the workspace builds one provider")]
    let config = ServerConfig::builder().with_no_client_auth();
    Arc::new(config.with_single_cert(vec![certificate], key).unwrap()).into()
}

/// The servers behind it have no TLS, so a client that went round it would fail.
async fn tunnel(client: TcpStream, tls: TlsAcceptor) -> io::Result<()> {
    let (mut client, mut head) = (BufStream::new(client), String::new());
    while client.read_line(&mut head).await? > "\r\n".len() {}
    assert!(head.contains(&BASE64_STANDARD.encode(CREDENTIALS)));
    let target = head.strip_prefix("CONNECT 127.0.0.1:").unwrap();
    let port = target.split_once(' ').unwrap().0.parse().unwrap();
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    client.flush().await?;
    let mut client = tls.accept(client.into_inner()).await?;
    io::copy_bidirectional(&mut client, &mut server).await?;
    Ok(())
}

#[test]
fn the_hub_and_s3_are_reached_through_a_proxy_once_its_authority_is_trusted() {
    let (server, sandbox, runtime) = (Server::start(), Sandbox::new(), Runtime::new().unwrap());
    let tls = certify(&sandbox.path(""));
    let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)));
    let listener = listener.unwrap();
    let proxy = format!("http://{CREDENTIALS}@{}", listener.local_addr().unwrap());
    runtime.spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(tunnel(client, tls.clone()));
        }
    });

    server.put("in.jsonl", requests(2));
    let with_tls = |url: &str| url.replace("http://", "https://");
    let batch = || {
        (sandbox.batch(TINY).flag("--input", "s3://data/in.jsonl"))
            .env("HTTPS_PROXY", &proxy)
            .env("HF_ENDPOINT", with_tls(sandbox.hub.endpoint()))
            .env("WARMSET_S3_ENDPOINT", with_tls(&server.endpoint()))
            .env("AWS_ACCESS_KEY_ID", Keys::READER.id)
            .env("AWS_SECRET_ACCESS_KEY", Keys::READER.secret)
    };
    let refusal = batch().fails_with("caBundle");
    assert!(!refusal.contains("hunter2"), "{refusal}");

    let folders = format!("/etc/ssl/certs:{}", sandbox.path("trusted").display());
    let outcome = batch().env("SSL_CERT_DIR", folders).succeeds();
    assert_eq!(outcome.lines.len(), 2);
    assert!(!outcome.stderr.contains("hunter2"), "{}", outcome.stderr);
}

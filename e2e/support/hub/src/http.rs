//! Just enough HTTP/1.1, on a bare socket so that a reply can be cut or stalled at any byte.

use std::io::{self, BufRead, BufReader, Cursor, Read, Write};
use std::net::TcpStream;

const MAX_HEAD_BYTES: u64 = 64 << 10;

/// What a client asked for.
#[derive(Clone, Debug)]
pub struct Request {
    /// The path, without the query.
    pub path: String,
    /// The first byte of a `Range` header.
    pub first_byte: Option<u64>,
    /// Its last byte, if it names one.
    pub last_byte: Option<u64>,
    /// The bearer token.
    pub token: Option<String>,
    pub(crate) is_head: bool,
    pub(crate) query: String,
    pub(crate) host: String,
}

impl Request {
    pub(crate) fn read(stream: &TcpStream) -> io::Result<Self> {
        let mut reader = BufReader::new(stream.take(MAX_HEAD_BYTES));
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            if reader.read_until(b'\n', &mut head)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Request::new(&mut headers);
        parsed.parse(&head).map_err(io::Error::other)?;

        let header = |name: &str| {
            let found = parsed
                .headers
                .iter()
                .find(|header| header.name.eq_ignore_ascii_case(name));
            str::from_utf8(found?.value).ok()
        };
        let range = header("range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-'));
        let target = parsed.path.unwrap_or_default();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        Ok(Self {
            path: path.to_owned(),
            first_byte: range.and_then(|(first, _)| first.parse().ok()),
            last_byte: range.and_then(|(_, last)| last.parse().ok()),
            token: header("authorization")
                .and_then(|value| value.strip_prefix("Bearer "))
                .map(str::to_owned),
            is_head: parsed.method == Some("HEAD"),
            query: query.to_owned(),
            host: header("host").unwrap_or_default().to_owned(),
        })
    }
}

pub(crate) struct Response {
    status: u16,
    headers: Vec<(&'static str, String)>,
    /// What `Content-Length` promises. A fault may deliver less.
    length_bytes: u64,
    body: Box<dyn Read>,
}

impl Response {
    pub fn stream(status: u16, length_bytes: u64, body: Box<dyn Read>) -> Self {
        Self {
            status,
            headers: Vec::new(),
            length_bytes,
            body,
        }
    }

    pub fn empty(status: u16) -> Self {
        Self::stream(status, 0, Box::new(io::empty()))
    }

    pub fn json(value: &serde_json::Value) -> Self {
        let text = value.to_string();
        Self::stream(200, text.len() as u64, Box::new(Cursor::new(text)))
            .header("Content-Type", "application/json")
    }

    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub fn map_body<R: Read + 'static>(self, change: impl FnOnce(Box<dyn Read>) -> R) -> Self {
        Self {
            body: Box::new(change(self.body)),
            ..self
        }
    }

    pub fn write(mut self, mut stream: &TcpStream) -> io::Result<()> {
        let mut head = Vec::new();
        write!(head, "HTTP/1.1 {} \r\n", self.status)?;
        write!(
            head,
            "Connection: close\r\nContent-Length: {}\r\n",
            self.length_bytes
        )?;
        for (name, value) in &self.headers {
            write!(head, "{name}: {value}\r\n")?;
        }
        head.extend(b"\r\n");
        stream.write_all(&head)?;
        io::copy(&mut self.body, &mut stream).map(drop)
    }
}

use std::io::{BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::pin::pin;

use super::*;

fn served() -> (AnswerStreams, SocketAddr) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let (streams, address) = (AnswerStreams::default(), listener.local_addr().unwrap());
    let server = streams.clone();
    thread::spawn(move || server.serve(listener));
    (streams, address)
}

fn open(streams: &AnswerStreams, task: &str) -> StreamWriter {
    streams.open(&TaskId(task.into()))
}

/// Returns once the response has started.
fn read(address: SocketAddr, task: &str) -> impl Iterator<Item = Piece> + use<> {
    let mut socket = TcpStream::connect(address).unwrap();
    write!(socket, "GET {} HTTP/1.0\r\n\r\n", path(task)).unwrap();
    let mut lines = BufReader::new(socket).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "HTTP/1.0 200 OK");
    lines.find(String::is_empty).unwrap();
    lines.map(|line| serde_json::from_str(&line).unwrap())
}

fn piece(index: u64, text: &str, last: bool) -> Piece {
    let text = text.to_owned();
    Piece { index, text, last }
}

#[test]
fn an_early_reader_gets_only_its_own_task_and_a_late_one_catches_up() {
    let (streams, address) = served();
    open(&streams, "other").finish(0, "another job's");
    let mut early = read(address, "ours");
    let writer = open(&streams, "ours");
    writer.push(1, "Par");
    assert_eq!(early.next(), Some(piece(1, "Par", false)));
    writer.finish(1, "Paris");
    assert_eq!(early.next(), Some(piece(1, "is", true)));
    writer.push(0, "Ro");
    writer.finish(0, "");
    drop(writer);

    let late: Vec<_> = read(address, "ours").collect();
    assert_eq!(late, [piece(0, "Ro", true), piece(1, "Paris", true)]);
    assert!(early.last().is_some_and(|it| it.index == 0 && it.last));
    assert!(streams.0.borrow().keys().eq(["ours"]));
}

#[test]
fn a_long_answer_comes_in_pieces_of_whole_characters() {
    let (streams, address) = served();
    let long = "€".repeat(MAX_PIECE_BYTES);
    open(&streams, "task").finish(0, &long);
    let pieces: Vec<_> = read(address, "task").collect();
    let ends: Vec<_> = pieces.iter().map(|piece| piece.last).collect();
    assert_eq!(ends, [false, false, false, true]);
    assert_eq!(pieces.into_iter().map(|p| p.text).collect::<String>(), long);
}

#[tokio::test]
async fn a_reader_that_stops_reading_costs_the_writer_no_wait_no_decoding_and_bounded_memory() {
    let writer = open(&AnswerStreams::default(), "task");
    assert!(!writer.has_waiting_reader());
    let mut reader = pin!(follow(writer.0.subscribe()));
    let write_on_demand = async {
        while !writer.has_waiting_reader() {
            tokio::task::yield_now().await;
        }
        writer.push(0, "a");
    };
    let (first, ()) = tokio::join!(reader.next(), write_on_demand);
    assert_eq!(first, Some(piece(0, "a", false)));

    for _ in 0..2 * MAX_TEXT_BYTES / 1024 {
        assert!(!writer.has_waiting_reader());
        writer.push(0, &"a".repeat(1024));
    }
    assert_eq!(writer.0.borrow().texts[&0].0.len(), MAX_TEXT_BYTES - 1023);
}

#[test]
fn a_bad_request_is_refused() {
    let (_streams, address) = served();
    // This is how the first release's kubectl plugin asks. It takes the reply as the end of the stream.
    let json_line = "{\"task\":\"task\"}\n";
    for (request, status) in [("GET / HTTP/1.0\r\n\r\n", " 404 "), (json_line, " 400 ")] {
        let mut socket = TcpStream::connect(address).unwrap();
        socket.write_all(request.as_bytes()).unwrap();
        let mut start = [0; 13];
        socket.read_exact(&mut start).unwrap();
        assert!(start.ends_with(status.as_bytes()), "{request}");
    }
}

#[test]
fn one_reader_too_many_closes_the_oldest_connection_and_closed_ones_do_not_count() {
    let (streams, address) = served();
    let writer = open(&streams, "task");
    let mut oldest = read(address, "task");
    for _ in 0..2 * MAX_READERS {
        drop(read(address, "task"));
    }
    writer.push(0, "a");
    assert!(oldest.next().is_some());

    let mut others: Vec<_> = (0..MAX_READERS).map(|_| read(address, "task")).collect();
    assert_eq!(oldest.next(), None);
    assert!(others.iter_mut().all(|reader| reader.next().is_some()));
}

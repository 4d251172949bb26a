//! AMQP lets a publisher put any bytes into a routing key or a property. lapin accepts only UTF-8,
//! and closes the connection on a frame that it cannot parse, so one such message would block a
//! queue forever. This module strips the unparsable parts from a frame before lapin sees it.
//! Message bodies are never changed.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use amq_protocol::{
    frame::parse_frame,
    protocol::constants::{FRAME_END, FRAME_HEADER, FRAME_METHOD},
};
use futures_util::{AsyncBufRead, AsyncRead, AsyncWrite, io::BufReader};

/// The size of a frame's prefix: its type, its channel, and the length of its payload.
const PREFIX: usize = 7;
/// lapin refuses frames above 128 KiB, which a publisher's headers plus the broker's can exceed.
const MAX_HEADER_FRAME: usize = 100 << 10;
/// RabbitMQ never sends a frame this large, so such a frame is passed through for lapin to refuse.
const MAX_INSPECTED: usize = 16 << 20;
const READ_BUFFER: usize = 64 << 10;

const BASIC_DELIVER: [u8; 4] = [0, 60, 0, 60];
/// The bytes before a content header's flags: the class, the weight, and the body size.
const BEFORE_FLAGS: usize = 12;
const CONTENT_TYPE: u16 = 1 << 15;
const CONTENT_ENCODING: u16 = 1 << 14;
const HEADERS: u16 = 1 << 13;

pub(super) struct Sanitized<S> {
    stream: BufReader<S>,
    /// The frame that is being read, or as much of it as is inspected.
    frame: Vec<u8>,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    Reading,
    /// Forwarding the rest of `frame`, and then `unread` bytes straight from the stream.
    Passing {
        passed: usize,
        unread: usize,
    },
}

impl<S: AsyncRead + Unpin> Sanitized<S> {
    pub fn new(stream: S) -> Self {
        let stream = BufReader::with_capacity(READ_BUFFER, stream);
        Self { stream, frame: Vec::new(), state: State::Reading }
    }

    /// Returns false if the stream ends first.
    fn poll_fill(&mut self, cx: &mut Context<'_>, length: usize) -> Poll<io::Result<bool>> {
        while self.frame.len() < length {
            let available = ready!(Pin::new(&mut self.stream).poll_fill_buf(cx))?;
            let count = available.len().min(length - self.frame.len());
            if count == 0 {
                return Poll::Ready(Ok(false));
            }
            self.frame.extend_from_slice(&available[..count]);
            Pin::new(&mut self.stream).consume(count);
        }
        Poll::Ready(Ok(true))
    }

    fn poll_some(&mut self, cx: &mut Context<'_>, out: &mut [u8]) -> Poll<io::Result<usize>> {
        loop {
            match &mut self.state {
                State::Passing { passed, .. } if *passed < self.frame.len() => {
                    let count = io::Read::read(&mut &self.frame[*passed..], out)?;
                    *passed += count;
                    return Poll::Ready(Ok(count));
                }
                State::Passing { unread: unread @ 1.., .. } => {
                    let room = out.len().min(*unread);
                    let count = ready!(Pin::new(&mut self.stream).poll_read(cx, &mut out[..room]))?;
                    *unread -= count;
                    return Poll::Ready(Ok(count));
                }
                State::Passing { .. } => {
                    self.frame.clear();
                    self.state = State::Reading;
                }
                State::Reading => {
                    if !ready!(self.poll_fill(cx, PREFIX))? {
                        return Poll::Ready(Ok(0));
                    }
                    let size = [self.frame[3], self.frame[4], self.frame[5], self.frame[6]];
                    let mut unread = u32::from_be_bytes(size) as usize + 1;
                    if matches!(self.frame[0], FRAME_METHOD | FRAME_HEADER)
                        && unread < MAX_INSPECTED
                    {
                        if !ready!(self.poll_fill(cx, PREFIX + unread))? {
                            return Poll::Ready(Ok(0));
                        }
                        sanitize(&mut self.frame);
                        unread = 0;
                    }
                    self.state = State::Passing { passed: 0, unread };
                }
            }
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Sanitized<S> {
    /// Returns all the frames that have arrived, since lapin does a round of work for each read.
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let mut filled = ready!(self.poll_some(cx, out))?;
        while filled < out.len()
            && !self.stream.buffer().is_empty()
            && let Poll::Ready(count @ 1..) = self.poll_some(cx, &mut out[filled..])?
        {
            filled += count;
        }
        Poll::Ready(Ok(filled))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Sanitized<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_close(cx)
    }
}

fn is_readable(frame: &[u8]) -> bool {
    frame.len() <= MAX_HEADER_FRAME && parse_frame(frame).is_ok()
}

fn sanitize(frame: &mut Vec<u8>) {
    let payload = &frame[PREFIX..frame.len() - 1];
    let is_header = frame[0] == FRAME_HEADER;
    if !(is_header || payload.starts_with(&BASIC_DELIVER)) || is_readable(frame) {
        return;
    }
    let repairs: Vec<_> = if is_header {
        [CONTENT_TYPE | HEADERS, HEADERS, CONTENT_TYPE, 0]
            .map(|kept| with_properties(payload, kept))
            .into()
    } else {
        vec![without_routing(payload)]
    };
    let framed = |payload: Vec<u8>| {
        [&frame[..3], &(payload.len() as u32).to_be_bytes(), &payload, &[FRAME_END]].concat()
    };
    if let Some(repaired) = repairs.into_iter().flatten().map(framed).find(|f| is_readable(f)) {
        tracing::warn!("an AMQP message is taken without the properties that cannot be read");
        *frame = repaired;
    }
}

/// A `basic.deliver` with an empty exchange and routing key, which nothing here looks at.
fn without_routing(deliver: &[u8]) -> Option<Vec<u8>> {
    let consumer_tag = 1 + usize::from(*deliver.get(BASIC_DELIVER.len())?);
    let delivery_tag_and_flag = 9;
    let kept = deliver.get(..BASIC_DELIVER.len() + consumer_tag + delivery_tag_and_flag)?;
    Some([kept, &[0, 0]].concat())
}

/// Rebuilds a content header with only the properties flagged in `kept`, which must be among the
/// first three.
fn with_properties(header: &[u8], kept: u16) -> Option<Vec<u8>> {
    let (before, rest) = header.split_at_checked(BEFORE_FLAGS)?;
    let (flags, mut rest) = rest.split_first_chunk()?;
    let flags = u16::from_be_bytes(*flags);
    let mut repaired = [before, &(flags & kept).to_be_bytes()].concat();
    for flag in [CONTENT_TYPE, CONTENT_ENCODING, HEADERS].into_iter().filter(|f| flags & f != 0) {
        let length = match flag {
            HEADERS => 4 + u32::from_be_bytes(*rest.first_chunk()?) as usize,
            _ => 1 + usize::from(*rest.first()?),
        };
        let property;
        (property, rest) = rest.split_at_checked(length)?;
        if kept & flag != 0 {
            repaired.extend(property);
        }
    }
    Some(repaired)
}

#[cfg(test)]
mod tests {
    use futures_util::{AsyncReadExt, FutureExt, TryStreamExt, stream};
    use proptest::{
        collection::vec,
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    fn frame(kind: u8, payload: &[&[u8]]) -> Vec<u8> {
        let payload = payload.concat();
        [&[kind, 0, 1][..], &(payload.len() as u32).to_be_bytes(), &payload, &[FRAME_END]].concat()
    }

    fn short(bytes: &[u8]) -> Vec<u8> {
        [&[bytes.len() as u8], bytes].concat()
    }

    proptest! {
        #![proptest_config(Config { cases: 500, rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn any_message_comes_out_readable_with_its_body_however_it_is_cut(
            texts in prop::array::uniform4(prop_oneof![vec(0..128_u8, 0..9), vec(any::<u8>(), 0..9)]),
            body in vec(any::<u8>(), 1..300),
            cut in 1..100_usize,
        ) {
            let [key, content_type, name, correlation_id] = texts.each_ref().map(|text| short(text));
            let table = [&name[..], b"t\x01"].concat();
            let sent = [
                frame(FRAME_METHOD, &[&BASIC_DELIVER, &short(b"tag"), &[0; 9], &short(b"events"), &key]),
                frame(FRAME_HEADER, &[
                    &[0, 60, 0, 0], &(body.len() as u64).to_be_bytes(), &[0b1010_0100, 0],
                    &content_type, &(table.len() as u32).to_be_bytes(), &table, &correlation_id,
                ]),
                frame(3, &[&body]),
            ];
            let (all, mut got) = (sent.concat(), Vec::new());
            let pieces = stream::iter(all.chunks(cut).map(io::Result::Ok)).into_async_read();
            Sanitized::new(pieces).read_to_end(&mut got).now_or_never().unwrap().unwrap();

            let after_deliver = parse_frame(&got[..]).unwrap().0;
            prop_assert_eq!(parse_frame(after_deliver).unwrap().0, &sent[2]);
            prop_assert_eq!(got == all, texts.iter().all(|text| str::from_utf8(text).is_ok()));
            let has_header = got.windows(table.len()).any(|window| window == table);
            prop_assert_eq!(has_header, str::from_utf8(&texts[2]).is_ok());
        }
    }
}

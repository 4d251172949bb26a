//! Wire framing for the feed. A frame can be written in several pieces.

use std::io::Write;

use crate::event::Seq;

/// The first byte of an unfragmented text message, and the markers of 16-bit and 64-bit lengths:
/// RFC 6455, section 5.2.
const FINAL_TEXT: u8 = 0x81;
const LENGTH_16: u8 = 126;
const LENGTH_64: u8 = 127;

pub(super) enum Transport {
    /// Framed by hand, since actix-ws would copy whole messages and queue 32 of them per client.
    WebSocket,
    ServerSentEvents {
        log: String,
    },
}

impl Transport {
    /// `cursor` is the one to resume with after this frame, whose text is `length` bytes long.
    pub fn open_frame(&self, out: &mut Vec<u8>, cursor: Option<Seq>, length: usize) {
        match self {
            Self::WebSocket => match u16::try_from(length) {
                Ok(short) if short < LENGTH_16.into() => out.extend([FINAL_TEXT, short as u8]),
                Ok(medium) => {
                    out.extend([FINAL_TEXT, LENGTH_16].iter().chain(&medium.to_be_bytes()))
                }
                Err(_) => {
                    out.extend(
                        [FINAL_TEXT, LENGTH_64].iter().chain(&(length as u64).to_be_bytes()),
                    );
                }
            },
            Self::ServerSentEvents { log } => {
                if let Some(seq) = cursor {
                    let _ = writeln!(out, "id: {log}:{seq}");
                }
                out.extend(b"data: ");
            }
        }
    }

    /// Keeps an idle connection open, and moves its cursor, with no frame. A WebSocket has its pings.
    pub fn keep_alive(&self, out: &mut Vec<u8>, cursor: Option<Seq>) {
        if let Self::ServerSentEvents { log } = self {
            let _ = match cursor {
                Some(seq) => write!(out, "id: {log}:{seq}\n\n"),
                None => write!(out, ":\n\n"),
            };
        }
    }

    pub fn close_frame(&self, out: &mut Vec<u8>) {
        if let Self::ServerSentEvents { .. } = self {
            out.extend(b"\n\n");
        }
    }
}

use proptest::{collection::vec, prelude::*};
use serde_json::{Value, json};

use super::*;
use crate::fuzz;

/// Yields one byte at a time, as the slowest pipe would, and counts the calls to `held`.
struct OneByteSource<'a> {
    rest: &'a [u8],
    held: usize,
    accesses: std::cell::Cell<usize>,
}

impl Source for OneByteSource<'_> {
    fn held(&self) -> &[u8] {
        self.accesses.update(|accesses| accesses + 1);
        &self.rest[..self.held]
    }

    fn read_more(&mut self) -> bool {
        let has_more = self.held < self.rest.len();
        self.held += usize::from(has_more);
        has_more
    }

    fn release(&mut self, bytes: usize) {
        (self.rest, self.held) = (&self.rest[bytes..], self.held - bytes);
    }
}

fn bytewise_splitter(text: &[u8]) -> Splitter<OneByteSource<'_>> {
    Splitter::new(OneByteSource { rest: text, held: 0, accesses: 0.into() }, 1)
}

fn all(splitter: &mut Splitter<impl Source>) -> Vec<(usize, Vec<u8>)> {
    std::iter::from_fn(|| splitter.next_piece().map(|piece| (piece.line, piece.bytes.to_vec())))
        .collect()
}

/// The pieces, which must be the same however the text is read.
fn all_in_every_way(text: &[u8]) -> Vec<(usize, Vec<u8>)> {
    let (found, mut decoding) = (all(&mut Splitter::new(text, 1)), Splitter::new(text, 1));
    assert_eq!(found, all(&mut bytewise_splitter(text)));
    let next = || decoding.next_value().map(|(piece, _)| (piece.line, piece.bytes.to_vec()));
    assert_eq!(found, Vec::from_iter(std::iter::from_fn(next)));
    found
}

fn pieces(text: impl AsRef<[u8]>) -> Vec<String> {
    let found = all_in_every_way(text.as_ref());
    found.iter().map(|(_, bytes)| String::from_utf8_lossy(bytes).into()).collect()
}

#[test]
fn a_cut_line_never_takes_its_neighbours_with_it() {
    let line = r#"{"a":[1,{"b":"c\"d"}],"e":{"f":null}}"#;
    for (cut, indent) in (1..line.len()).flat_map(|cut| [(&line[..cut], ""), (&line[..cut], "  ")])
    {
        for lines in [&["{}", cut, line, line][..], &[cut, cut, line], &[line, cut]] {
            let text: String = lines.iter().flat_map(|line| [indent, line, "\r\n\n"]).collect();
            assert_eq!(pieces(text), lines);
        }
    }
}

#[test]
fn a_bad_record_is_one_piece_in_every_layout() {
    let good = r#"{"log":"ok"}"#;
    let records: [&[u8]; 21] = [
        br#"{"v":nan}"#,
        br#"{"v":[-Infinity,{"w":None}]}"#,
        b"{\"v\":\"caf\xe9\"}",
        b"{\"v\":\"a\tb\x1b\0\"}",
        b"{\"v\":\"two\nlines\"}",
        br#"{"v":"say "hi" now"}"#,
        br#"{"v":"5" disk"}"#,
        br#"{"v":"{"a":1}","w":2}"#,
        br#"{"v":"[{"a":1},{"b":2}]"}"#,
        br#"{"v":"{"a":1} {"b":2}"}"#,
        br#"{"v":"ids ["a","b"] bad"}"#,
        b"{\"v\":\"got\n[1, 2] and\n[]\n{ x\"}",
        br#"{"v":"C:\users"}"#,
        br#"{"v":"C:\dir\"}"#,
        br#"{"v":"C:\dir\","w":{}}"#,
        br#"{"log":"{"log":"ok"}"}"#,
        br#"{'v': 'w'}"#,
        br#"{"v":1,}"#,
        br#"{"v":[1,2}"#,
        br#"{"v":1]}"#,
        br#"{"v":Point{"w":1}}"#,
    ];
    let layouts = [("", "\n", ""), ("", "", ""), ("[", ",", "]"), ("[\n  ", ",\n  ", "\n]\n")];
    for (bad, (open, between, close)) in records.iter().flat_map(|r| layouts.map(|l| (*r, l))) {
        let inner = [good.as_bytes(), bad, good.as_bytes()].join(between.as_bytes());
        let text = [open.as_bytes(), &inner, close.as_bytes()].concat();
        assert_eq!(pieces(text), [good, &String::from_utf8_lossy(bad), good]);
    }
}

#[test]
fn an_element_that_is_not_closed_ends_at_the_next_or_with_its_array() {
    assert_eq!(
        pieces(r#"[{"a":1,{"b":2},nan,{"c":3]"#),
        [r#"{"a":1,"#, r#"{"b":2}"#, "nan", r#"{"c":3"#]
    );
    assert_eq!(pieces("[{},{\"a\n[{}]"), ["{}", "{\"a", "{}"]);
    for cut in [r#"{"a":{"x":1,"#, r#"{"a":"cut,"#, r#"{"a":"[{"b":1,"#] {
        assert_eq!(pieces(format!(r#"[{cut}{{"a":1}},{{}}]"#)), [cut, r#"{"a":1}"#, "{}"]);
    }
}

#[test]
fn a_cut_line_ends_where_its_writer_began_again() {
    for gap in ["\0\0", "\u{feff}", "\n\t"] {
        let found = pieces(format!(r#"{{"a":1,"b":"cu{gap}{{"a":2}}"#));
        assert_eq!(found[1..], [r#"{"a":2}"#], "{gap:?}");
    }
}

#[test]
fn a_line_of_plain_text_is_one_piece() {
    let lines = [
        "[INFO] up",
        "{}",
        "2026 was \"a\" year {}",
        "[ 1.5] eth0",
        "[10:00:00,5] a",
        "[error] {} no",
        ",{}]}",
        "{}",
    ];
    assert_eq!(pieces(lines.join("\n")), lines);
}

#[test]
fn a_broken_pretty_object_is_one_piece_and_its_error_has_its_own_line() {
    let broken = "{\n  \"a\": [\n    {}\n    {}\n  ]\n}";
    assert_eq!(pieces(format!("{broken}\n{{}}")), [broken, "{}"]);
    let Err(error) = (Piece { bytes: broken.as_bytes(), line: 10 }).json() else { panic!() };
    assert_eq!(error.line, 13);
}

#[test]
fn what_tools_leave_between_records_is_passed_over() {
    assert_eq!(
        pieces("\u{feff}{}\u{feff}[{},]\n\0\0{},\n\x1e{}\n{\"a\n\u{feff}{}"),
        ["{}", "{}", "{}", "{}", "{\"a", "{}"]
    );
}

#[test]
fn only_a_text_that_is_one_array_without_its_end_fails_whole() {
    for (text, is_whole) in [
        ("\n[{},{}", false),
        ("[{},{\"a", false),
        ("[{},{\"a}]", true),
        ("[{}]\n[{}", true),
        ("[{\"a\n{}", true),
    ] {
        let mut splitter = Splitter::new(text.as_bytes(), 1);
        assert_eq!(all(&mut splitter).len(), 2);
        assert_eq!(splitter.finish().1.is_ok(), is_whole, "{text}");
    }
}

#[test]
fn the_work_is_linear_when_every_record_is_bad() {
    for bad in [
        "{\"a\":[\n",
        "{\"a\":\n",
        "{\"\n",
        "[",
        "[\n",
        "{",
        "{]",
        "[{\"a\":[}",
        "\" ",
        "{\"a\" \"",
        "[1 ",
        "{\"a\":\"\\\"},",
        "{\"a\":\"b",
        "\"{\"a",
    ] {
        let accesses = |count: usize| {
            let text = bad.repeat(count);
            let mut splitter = bytewise_splitter(text.as_bytes());
            all(&mut splitter);
            splitter.finish().0.accesses.get()
        };
        assert!(accesses(4000) <= 5 * accesses(1000), "{bad}");
    }
}

fn records() -> impl Strategy<Value = Vec<Value>> {
    let text = || r#"[\]\[{}",:\\ \né]{0,6}"#;
    let leaf = prop_oneof![text().prop_map(Value::from), any::<f64>().prop_map(Value::from)];
    let object = move |inner| vec((text(), inner), 0..3).prop_map(Value::from_iter);
    let value = leaf.prop_recursive(4, 16, 3, move |inner| {
        prop_oneof![vec(inner.clone(), 0..3).prop_map(Value::from), object(inner)]
    });
    vec(object(value.boxed()), 0..5)
}

proptest! {
    #![proptest_config(fuzz::seeded(200))]

    #[test]
    fn well_formed_records_come_out_as_they_went_in(records in records()) {
        let joined = |between: &str, write: fn(&Value) -> String| {
            records.iter().map(write).collect::<Vec<_>>().join(between)
        };
        let unindented = |text: String| text.lines().map(str::trim).collect::<Vec<_>>().join("\n");
        for text in [
            joined("", Value::to_string),
            joined("\r\n", Value::to_string),
            joined("\n", |record| format!("{record:#}")),
            unindented(joined("\n", |record| format!("{record:#}"))),
            json!(records).to_string(),
            format!("{:#}", json!(records)),
            unindented(format!("{:#}", json!(records))),
        ] {
            let read = pieces(&text).into_iter().map(|piece| piece.parse::<Value>().unwrap());
            prop_assert_eq!(&read.collect::<Vec<_>>(), &records, "{}", text);
        }
    }
}

#[test]
fn fuzz_no_content_is_lost_and_no_valid_array_is_misread() {
    let seeds: [&[u8]; 3] = [
        b"{\"a\":[1,{\"b\":\"c\\\"\\u00e9\"}]}\n{\"d\":\"\xc3\xa9\"}\r\n[INFO] up\n",
        b"[{\"a\":-1.5e3},\"b\",[true],null,{\"c\":{}}]",
        b"\xef\xbb\xbf[\n  {\n    \"a\": [\n      {}\n    ]\n  },\n  {}\n]",
    ];
    fuzz::mutations(&seeds, |text| {
        let found = all_in_every_way(text);
        let content = |bytes: &[u8]| -> Vec<u8> {
            let between = b" \t\r\n\x0c\0\x1e,[]\xef\xbb\xbf";
            bytes.iter().copied().filter(|byte| !between.contains(byte)).collect()
        };
        assert_eq!(
            found.iter().flat_map(|(_, bytes)| content(bytes)).collect::<Vec<_>>(),
            content(text)
        );
        for (line, bytes) in &found {
            let piece = Piece { bytes, line: *line };
            let last_line = piece.json().err().map_or(*line, |error| error.line);
            assert!(last_line <= 1 + line_breaks(text));
            let is_object = piece.each_member(|_, _| {});
            assert!(is_object || !bytes.starts_with(b"{") || piece.json().is_err());
        }
        if let Ok(elements) = serde_json::from_slice::<Vec<&RawValue>>(text) {
            assert!(
                found
                    .iter()
                    .map(|(_, bytes)| bytes)
                    .eq(elements.iter().map(|e| e.get().as_bytes()))
            );
        }
    });
}

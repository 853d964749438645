"""The text of a file that a request brings."""

import io
import time
from threading import BoundedSemaphore

from tokenlane.processors.media.errors import BadMedia

_PDF_MARKS_WITHIN = 1024  # bytes of either end: readers allow other text around a PDF
_MOST_PAGE_BYTES = 16 << 20  # of one page's commands, which are parsed with no chance to stop
_READERS = BoundedSemaphore(2)  # pypdf is pure Python, and would starve the event loop.


def is_pdf(data: bytes) -> bool:
    enclosed = b"%PDF-" in data[:_PDF_MARKS_WITHIN] and b"%%EOF" in data[-_PDF_MARKS_WITHIN:]
    return data.startswith(b"%PDF-") or (enclosed and b"startxref" in data[-_PDF_MARKS_WITHIN:])


def plain_text(data: bytes) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise BadMedia("it is not a PDF, an image or text in UTF-8")
    return text


def pdf_text(data: bytes, max_pages: int, seconds: float) -> str:
    """Only what it holds as text: its pictures are not read. `seconds` are of CPU time."""
    import pypdf  # Few servers ever need it.

    deadline = time.thread_time() + seconds

    def check_time(*_: object) -> None:
        if time.thread_time() > deadline:
            raise BadMedia(f"the PDF was not read within {seconds:g} seconds (`read_seconds`)")

    try:
        with _READERS:
            pages, texts = pypdf.PdfReader(io.BytesIO(data)).pages, []
            if len(pages) > max_pages:
                raise BadMedia(
                    f"the PDF has more than the limit of {max_pages} pages (`max_pages`)"
                )
            for page in pages:
                if (commands := page.get_contents()) is not None and len(
                    commands.get_data()
                ) > _MOST_PAGE_BYTES:
                    raise BadMedia("a page of the PDF is too intricate to read")
                texts.append(page.extract_text(visitor_operand_before=check_time).strip())
        check_time()  # Inside a form, pypdf logs an exception and goes on.
    except BadMedia:
        raise
    except pypdf.errors.FileNotDecryptedError:
        raise BadMedia("the PDF needs a password") from None
    except Exception as error:  # A damaged file can raise any kind.
        raise BadMedia(f"the PDF is damaged ({type(error).__name__})") from None
    if not any(texts):
        raise BadMedia("the PDF holds no text; send a scan's pages as images")
    return "\n\n".join(filter(None, texts)).encode(errors="replace").decode()

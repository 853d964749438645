"""The text of a file that a request brings."""

import io
import time

from tokenlane.processors.media.errors import BadMedia

_PDF_HEADER_WITHIN = 1024  # bytes; readers allow other text before it


def is_pdf(data: bytes) -> bool:
    return data[:_PDF_HEADER_WITHIN].lstrip(b"\xef\xbb\xbf \t\r\n\0").startswith(b"%PDF-")


def plain_text(data: bytes) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise BadMedia("it is not a PDF, an image or text in UTF-8")
    return text


def pdf_text(data: bytes, max_pages: int, seconds: float) -> str:
    """Only what it holds as text: its pictures are not read."""
    import pypdf  # Few servers ever need it.

    deadline = time.monotonic() + seconds

    def check_time(*_: object) -> None:
        if time.monotonic() > deadline:
            raise BadMedia(f"the PDF was not read within {seconds:g} seconds (`read_seconds`)")

    try:
        pages = pypdf.PdfReader(io.BytesIO(data)).pages
        if len(pages) > max_pages:
            raise BadMedia(f"the PDF has more than the limit of {max_pages} pages (`max_pages`)")
        texts = [page.extract_text(visitor_operand_before=check_time).strip() for page in pages]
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

-- Quarto adds require.js and jQuery, from a CDN, to each page with an HTML output such as a pandas table.
-- No output on this site uses them.
function Meta(meta)
  meta["header-includes"] = meta["header-includes"]:filter(function(include)
    return not pandoc.write(pandoc.Pandoc(include), "native"):find("cdn.jsdelivr.net", 1, true)
  end)
  return meta
end

-- Quarto turns a Markdown image's text into a caption, and leaves the image without alt text.
function Figure(figure)
  local caption = pandoc.utils.stringify(figure.caption.long)
  return figure:walk({
    Image = function(image)
      image.attributes["fig-alt"] = image.attributes["fig-alt"] or caption
      return image
    end,
  })
end

-- A table that is wider than the screen scrolls by itself, and leaves the page's width alone.
function Table(table)
  return pandoc.Div(table, { class = "table-responsive" })
end
